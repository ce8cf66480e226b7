"""Fetches a file with a known checksum."""

import hashlib
import http.client
import sys
import urllib.request
import uuid
from pathlib import Path

from tfds_builders.errors import DataError

_TIMEOUT_SECONDS = 30
_MAX_BYTES = 64 << 20


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def download(url: str, checksum: str, target: Path, *, advice: str) -> Path:
    """Makes `target` the file at `url`, unless it already is. `advice` ends errors."""
    if target.is_file() and sha256(target.read_bytes()) == checksum:
        return target
    print(f"Downloading {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f"{target.name} could not be downloaded from {url} ({error}). {advice}"
        ) from None
    if sha256(content) != checksum:
        raise DataError(
            f"{target.name} from {url} does not have the expected checksum. {advice}"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return target
