"""Where a data set's files are, and the form of what is read from them."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_zoo.splits import DataError

# Split name -> feature name -> one value per example, in the publisher's order.
Examples = dict[str, dict[str, Any]]

_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Files:
    """Where a data set's files are on this machine, and where they came from."""

    paths: Mapping[str, Path]
    urls: Mapping[str, str | None]

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Give a file's path, and blame that file for whatever goes wrong in the block."""
        try:
            yield self.paths[name]
        except _UNREADABLE as error:
            remedy = f" Replace it with {self.urls[name]}" if self.urls[name] else ""
            reason = str(error).rstrip(".")
            raise DataError(f"Cannot use {self.paths[name]}: {reason}.{remedy}") from error


def tfds_home() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def manual_dir() -> Path:
    """Where tensorflow-datasets looks for files that were downloaded by hand."""
    return tfds_home() / "downloads" / "manual"
