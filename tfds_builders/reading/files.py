"""Finds files, and opens them whatever their compression."""

import codecs
import contextlib
import contextvars
import dataclasses
import gzip
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tfds_builders.errors import DataError

# `wget -r` leaves PhysioNet's files four folders down.
MAX_DEPTH = 5
MAX_RECORD_BYTES = 16 << 20

_GZIP = b"\x1f\x8b"
_TABLE_SUFFIX = re.compile(r"\.((csv|tsv|txt)(\.gz)?|parquet|pq)$", re.IGNORECASE)
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tar\.gz|tgz|zip)$", re.IGNORECASE)
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


_ENCODING = contextvars.ContextVar("encoding", default="utf-8")


@contextlib.contextmanager
def encoded_as(encoding: str | None) -> Iterator[None]:
    """Gives every `File` that is made in the block this encoding, by default UTF-8."""
    encoding = encoding or "utf-8"
    try:
        "a".encode(encoding)
    except LookupError:
        raise DataError(
            f"There is no encoding {encoding!r}. Give one such as cp1252 or utf-16."
        ) from None
    token = _ENCODING.set(codecs.lookup(encoding).name)
    try:
        yield
    finally:
        _ENCODING.reset(token)


@dataclasses.dataclass(frozen=True)
class File:
    """A file on disk or, with `content`, a member of an archive."""

    path: Path
    content: bytes | None = dataclasses.field(default=None, repr=False)
    encoding: str = dataclasses.field(default_factory=_ENCODING.get)

    def __str__(self) -> str:
        return str(self.path)

    def undecodable(self) -> DataError:
        return DataError(
            f"{self} is not {self.encoding.upper()} text. Save it as UTF-8, or name "
            "its `encoding` (--encoding), such as cp1252 or utf-16."
        )

    @contextlib.contextmanager
    def open_raw(self) -> Iterator[IO[bytes]]:
        with explained_failures(self.path):
            if self.content is not None:
                yield io.BytesIO(self.content)
            else:
                with self.path.open("rb") as raw:
                    yield raw

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, Callable[[], int]]]:
        """Gives the text as UTF-8, and a function that tells the position on disk."""
        with self.open_raw() as raw:
            stream: Any = raw
            # Browsers unpack a download and keep its name, so go by the content.
            if _peek(stream).startswith(_GZIP):
                stream = gzip.GzipFile(fileobj=raw)
            if self.encoding != "utf-8":
                source = pa.PythonFile(stream, mode="r")
                stream = io.BufferedReader(
                    pa.transcoding_input_stream(source, self.encoding, "utf-8")
                )
            elif _peek(stream).startswith(codecs.BOM_UTF8):
                stream.read(len(codecs.BOM_UTF8))
            try:
                yield stream, raw.tell
            except UnicodeError:
                raise self.undecodable() from None

    def size(self) -> int:
        with self.open_raw() as raw:
            return raw.seek(0, io.SEEK_END)

    def unpacks_beyond(self, limit: int) -> bool:
        """Tells whether there are more than `limit` bytes, without holding them."""
        with self.open_raw() as raw:
            if not _peek(raw).startswith(_GZIP):
                return raw.seek(0, io.SEEK_END) > limit
            return gzip.GzipFile(fileobj=raw).seek(limit + 1) > limit


def beyond_limit(file: object, limit: int) -> DataError:
    size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
    return DataError(f"{file} is beyond the limit of {size}, unpacked.")


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(4)
    stream.seek(0)
    return start


@contextlib.contextmanager
def explained_failures(path: Path) -> Iterator[None]:
    """Turns a failure to read or unpack `path` into a message."""
    try:
        yield
    except _DAMAGE:
        raise DataError(
            f"{path} is truncated or damaged. Download or copy it again."
        ) from None
    except OSError as error:
        cause = error.strerror or "it is truncated or damaged"
        raise DataError(f"{path} cannot be read: {cause}.") from None


def refuse_web_page(file: File, start: bytes) -> None:
    if re.match(rb"\s*<(!doctype|!--|html|head|body|\?xml|meta|script)", start.lower()):
        raise DataError(
            f"{file} is an HTML page, not data: probably a login or error page that "
            "was saved under this name. Sign in and download the file again."
        )


def table_stem(path: Path) -> str | None:
    """Gives a table's name in lower case without suffixes; None for other files."""
    suffix = _TABLE_SUFFIX.search(path.name)
    return path.name[: suffix.start()].lower() if suffix else None


def archive_stem(path: Path) -> str | None:
    suffix = _ARCHIVE_SUFFIX.search(path.name)
    return path.name[: suffix.start()].lower() if suffix else None


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    with explained_failures(path):
        if not path.exists():
            raise DataError(f"{path} does not exist.")
    return path


def existing_folder(path: str | Path) -> Path:
    path = existing(path)
    if not path.is_dir():
        advice = "Unpack it" if archive_stem(path) else "Give the folder that holds it"
        raise DataError(f"{path} is a file, and a folder is needed. {advice}.")
    return path


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def entries(folder: Path) -> list[Path]:
    """Lists a folder without the files that operating systems leave in it."""
    with explained_failures(folder):
        return sorted(path for path in folder.iterdir() if not _is_hidden(path.name))


def levels(folder: Path) -> Iterator[list[Path]]:
    """Gives `[folder]`, then its subfolders, then theirs."""
    level = [folder]
    for _ in range(MAX_DEPTH + 1):
        yield level
        below = []
        for parent in level:
            # A disk's top folder holds lost+found, which only root may list.
            with contextlib.suppress(DataError, OSError):
                below += [path for path in entries(parent) if path.is_dir()]
        if not (level := below):
            return


def nearest_folders(folder: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """Gives the wanted folders at the least depth at or below `folder`."""
    entries(folder)
    for level in levels(folder):
        found = []
        for candidate in level:
            with contextlib.suppress(DataError):
                if is_wanted(candidate):
                    found.append(candidate)
        if found:
            return found
    return []


def only_folder(found: list[Path], holding: str) -> Path:
    if len(found) > 1:
        raise DataError(
            f"Both {found[0]} and {found[1]} hold {holding}. Name the one to use."
        )
    return found[0]


def tables_in(folder: Path) -> dict[str, list[Path]]:
    """Groups a folder's tables by `table_stem`."""
    tables: dict[str, list[Path]] = {}
    for path in entries(folder):
        if (stem := table_stem(path)) and not path.is_dir():
            tables.setdefault(stem, []).append(path)
    return tables


def one_copy(copies: list[Path]) -> Path:
    """Picks among files of one table: a plain file that matches its gzip, or stops."""
    plain, *others = sorted(copies, key=lambda path: len(path.name))
    for other in others:
        if other.name.lower() != f"{plain.name.lower()}.gz" or not _unpacks_to(
            other, plain
        ):
            raise DataError(
                f"{plain} and {other.name} are two copies of one table, and they may "
                "differ. Move one of them out of the folder."
            )
    return plain


def _unpacks_to(packed: Path, plain: Path) -> bool:
    # A gzip file ends with its unpacked size, modulo 2^32.
    with File(packed).open_raw() as raw:
        raw.seek(-4, io.SEEK_END)
        return int.from_bytes(raw.read(), "little") == plain.stat().st_size % 2**32


def members(archive: Path) -> Iterator[File]:
    """Gives the tables in a tar or zip archive, without writing them to disk."""
    with File(archive).open_raw() as raw:
        refuse_web_page(File(archive), raw.read(200))
        raw.seek(0)
        unpack = _zip_members if archive.suffix.lower() == ".zip" else _tar_members
        for name, size, stream in unpack(raw):
            inner = Path(name.lstrip("/"))
            if not table_stem(inner) or any(map(_is_hidden, inner.parts)):
                continue
            if size > MAX_RECORD_BYTES:
                raise beyond_limit(archive / inner, MAX_RECORD_BYTES)
            yield File(archive / inner, stream.read(size + 1))


def _zip_members(raw: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    try:
        with zipfile.ZipFile(raw) as archive:
            for member in archive.infolist():
                with archive.open(member) as stream:
                    yield member.filename, member.file_size, stream
    except RuntimeError:
        raise OSError(0, "it is encrypted, or packed by an unknown method") from None


def _tar_members(raw: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(fileobj=raw) as archive:
        for member in archive:
            if member.isfile() and (stream := archive.extractfile(member)):
                yield member.name, member.size, stream
        # A tar file ends in zeros, and gzip checks its sum only at the very end.
        rest = archive.fileobj
        if not rest.read(1):
            raise EOFError
        while rest.read(1 << 20):
            pass
