"""A TFDS builder whose prepared data belongs to the files it was made from."""

import abc
import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from tfds_builders import prepared
from tfds_builders.account import SPLITS, format_account
from tfds_builders.errors import DataError
from tfds_builders.reading.files import File, encoded_as

# Larger files are told apart by their size and times, so that reuse stays quick.
_MAX_HASHED_BYTES = 16 << 20
_FINGERPRINT_LENGTH = 16

PathLike = str | os.PathLike[str]
Examples = Iterator[tuple[str, dict[str, Any]]]


def _fingerprint(paths: Sequence[Path], encoding: str | None) -> str:
    digest = hashlib.sha256((encoding or "").encode())
    for path in paths:
        with File(path).open_raw() as raw:
            status = os.fstat(raw.fileno())
            digest.update(os.fsencode(os.path.realpath(path)))
            digest.update(f"\0{status.st_size}\0".encode())
            if status.st_size <= _MAX_HASHED_BYTES:
                digest.update(raw.read())
            else:
                digest.update(f"{status.st_mtime_ns} {status.st_ctime_ns}".encode())
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def _write_failure(error: BaseException | None) -> str | None:
    """Finds a failed write beneath the errors in which TFDS wraps it."""
    failure = None
    while error is not None:
        if isinstance(error, OSError):
            failure = error.strerror or str(error)
        elif hasattr(error, "error_code"):  # TensorFlow's own file errors.
            failure = getattr(error, "message", "").rpartition("; ")[2]
        error = error.__cause__
    return failure


class LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Does nothing: Google's bucket does not have these datasets."""


class SourcedBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Keeps one prepared copy for each state of the source files.

    TFDS knows a dataset by name and version alone, and would serve old data for a new
    folder. Here the copy lies in `<name>/<config>/from-<fingerprint>/<version>`, and
    `download_and_prepare` picks it, since only that call is told the `manual_dir`.
    """

    def __init__(
        self,
        *,
        source: PathLike | None = None,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._source, self._encoding = source, encoding
        self._prepared_dir: Path | None = None
        self.was_reused = False
        # TFDS reads the variable only once, when it is imported.
        kwargs["data_dir"] = kwargs.get("data_dir") or os.environ.get("TFDS_DATA_DIR")
        super().__init__(**kwargs)
        self._original_state.update(source=source, encoding=encoding)

    @abc.abstractmethod
    def _locate(
        self, folder: Path, downloads: Path, *, is_default: bool
    ) -> Sequence[Path]:
        """Finds and remembers the files to read, and gives all of them."""

    @abc.abstractmethod
    def _read(self) -> Mapping[str, Examples]:
        """Gives each split's examples."""

    @abc.abstractmethod
    def _metadata(self) -> dict[str, Any]:
        """Gives the metadata, once every example has been read."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "prepared_dir": self._prepared_dir}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["prepared_dir"]:
            self._move_to(state["prepared_dir"])

    @property
    def info(self) -> tfds.core.DatasetInfo:
        # TFDS's own cache could not be dropped when the folder changes.
        if "_current_info" not in vars(self):
            self._current_info = self._info()
        return self._current_info

    def _move_to(self, prepared_dir: Path) -> None:
        self._prepared_dir, self._data_dir = prepared_dir, str(prepared_dir)
        file_format = self.info.file_format
        del self._current_info
        if not prepared_dir.exists():
            self.info.set_file_format(file_format)
            return
        with prepared.reading_description(prepared_dir):
            self.info.read_from_directory(prepared_dir)
            if "account" not in self.info.metadata:
                raise FileNotFoundError("metadata.json")

    def is_prepared(self) -> bool:
        return self._prepared_dir is not None and self._prepared_dir.exists()

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        self._open_only_copy()
        return super().as_dataset(*args, **kwargs)

    def as_data_source(self, *args: Any, **kwargs: Any) -> Any:
        self._open_only_copy()
        return super().as_data_source(*args, **kwargs)

    def _home(self) -> Path:
        return Path(self.data_dir_root, self.name, self.builder_config_name or "")

    def _copy_of(self, folder: Path, downloads: Path, *, is_default: bool) -> str:
        with encoded_as(self._encoding):
            files = self._locate(folder, downloads, is_default=is_default)
        return f"from-{_fingerprint(files, self._encoding)}"

    def _open_only_copy(self) -> None:
        """Picks the prepared copy where `download_and_prepare` has not been called."""
        if self._prepared_dir is not None or self.data_path.exists():
            return
        wanted = "from-" + "?" * _FINGERPRINT_LENGTH
        if self._source is not None:
            downloads = Path(self.data_dir_root, "downloads")
            wanted = self._copy_of(Path(self._source), downloads, is_default=False)
        copies = sorted(self._home().glob(f"{wanted}/{self.version}"))
        if not copies:
            raise DataError(
                f"{self._home()} holds no prepared copy of this data. Call `prepare`, "
                "or `tfds.load` with download=True."
            )
        if len(copies) > 1:
            raise DataError(
                f"{self.name} has been prepared from several sources: "
                f"{', '.join(map(str, copies))}. Each account.txt names its source. "
                "Choose one with `tfds.builder_from_directory(folder)`, or with "
                'builder_kwargs={"source": folder_of_the_source}.'
            )
        self._move_to(copies[0])
        prepared.refuse_cut_files(self.info)
        print(self.info.metadata["account"]["notes"][0], file=sys.stderr)

    def download_and_prepare(
        self,
        *,
        download_dir: PathLike | None = None,
        download_config: tfds.download.DownloadConfig | None = None,
        **kwargs: Any,
    ) -> None:
        config = download_config or tfds.download.DownloadConfig()
        root = Path(self.data_dir_root)
        downloads = Path(download_dir or root / "downloads")
        given = self._source if self._source is not None else config.manual_dir
        folder = downloads / "manual" if given is None else Path(given)
        copy = self._copy_of(folder, downloads, is_default=given is None)
        if config.max_examples_per_split is not None:
            copy += f"-first-{config.max_examples_per_split}"
        target = self._home() / copy / str(self.version)
        self._move_to(target)
        self.was_reused = target.exists() and not config.download_mode.overwrite_dataset
        if self.was_reused:
            prepared.refuse_cut_files(self.info)
            return
        try:
            # The records are patients' rows, so only their owner may reach them.
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with encoded_as(self._encoding):
                super().download_and_prepare(
                    download_dir=download_dir,
                    download_config=dataclasses.replace(config, try_download_gcs=False),
                    **kwargs,
                )
            for path in [target, *target.iterdir()]:
                # Some mounted file systems have no modes to change.
                with contextlib.suppress(OSError):
                    path.chmod(0o700 if path.is_dir() else 0o600)
        except DataError:
            raise
        except Exception as error:
            if (failure := _write_failure(error)) is None:
                raise
            if not target.exists():
                raise DataError(
                    f"The dataset could not be written to {root}: {failure}. Make "
                    "room there, or set TFDS_DATA_DIR to another folder."
                ) from None
            self._move_to(target)  # Another process finished the same build first.
        finally:
            with contextlib.suppress(OSError):
                target.parent.rmdir()  # It is empty only after a failure.

    def _split_generators(self, dl_manager: Any) -> Mapping[str, Examples]:
        return self._read()

    def _generate_examples(self, examples: Examples) -> Examples:
        return examples

    def _download_and_prepare(self, dl_manager: Any, download_config: Any) -> None:
        super()._download_and_prepare(dl_manager, download_config)
        self.info.metadata.update(self._metadata())
        text = format_account(self.info.metadata["account"])
        Path(self.data_dir, "account.txt").write_text(
            text + "\n", encoding="utf-8", errors="replace"
        )

    def _should_cache_ds(self, *args: Any, **kwargs: Any) -> bool:
        # TFDS judges by the packed size, and would cache ten times as much.
        return False

    def _log_download_bytes(self) -> None:
        """Says nothing: TFDS would announce a download of unknown size."""

    def _log_download_done(self) -> None:
        print(format_account(self.info.metadata["account"]), end="\n\n")


def refuse_empty_splits(sizes: Mapping[str, int], cause: str) -> None:
    for split in SPLITS:
        if not sizes.get(split):
            raise DataError(f"The {split} split would have no stays. {cause}")
