"""A data set: its files, how to read and check them, and how to encode what they hold."""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from model_zoo.data import cache
from model_zoo.data.files import Examples, Files, manual_dir, tfds_home
from model_zoo.splits import DataError, Splits


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """Calling it with a data folder, or None for tensorflow-datasets, gives the `Splits`.

    Attributes:
        name: Its folder under the data folder, and its name in tensorflow-datasets.
        urls: The publisher's address for each file name; None if users bring the file.
        read: From the files to examples.
        encode: From examples to a problem's arrays.
        sizes: The published number of examples in each split. Fewer load, with a warning.
        digest: `digest(examples)` for the whole published set, where it is known.
        other_folders: Further folder names to look under.
        apart: Decode files in a process of its own, whose memory then goes back to the system.
    """

    name: str
    urls: Mapping[str, str | None] = field(repr=False)
    read: Callable[[Files], Examples] = field(repr=False)
    encode: Callable[[Examples], Splits] = field(repr=False)
    sizes: Mapping[str, int] = field(default_factory=dict, repr=False)
    digest: str | None = field(default=None, repr=False)
    other_folders: tuple[str, ...] = field(default=(), repr=False)
    apart: bool = field(default=False, repr=False)

    def __call__(self, data_dir: Path | None) -> Splits:
        if data_dir is None and all(self.urls.values()):
            splits = self._cached([str(tfds_home())], lambda: self.encode(self._from_tfds()))
        else:
            paths = self.locate(data_dir or manual_dir())
            stamps = [_stamp(path) for path in paths.values()]
            decode = self._decode_apart if self.apart else self._decode
            splits = self._cached(stamps, lambda: decode(paths))
        for name, published in self.sizes.items():
            found = len(getattr(splits, name)[1])
            if found != published:
                warnings.warn(
                    f"This copy of {self.name} has {found:,} of the {published:,} {name} examples,"
                    " so results on it do not compare with published ones.",
                    stacklevel=3,
                )
        return splits

    def locate(self, data_dir: Path) -> dict[str, Path]:
        """The files, from the first likely folder that has any of them."""
        folders = [data_dir / name for name in (self.name, *self.other_folders, ".")]
        holding = (f for f in folders if any(os.path.isfile(f / name) for name in self.urls))
        folder = next(holding, folders[0])
        missing = [name for name in self.urls if not os.path.isfile(folder / name)]
        if missing:
            raise DataError(
                f"{folder / missing[0]} is missing. Put in {folder}:{self.listing(missing)}"
            )
        return {name: folder / name for name in self.urls}

    def listing(self, names: list[str]) -> str:
        """A line for each file, on where to get it."""
        return "".join(
            f"\n  {name}, as downloaded from {url}" if (url := self.urls[name]) else f"\n  {name}"
            for name in names
        )

    def from_files(self, paths: Mapping[str, Path]) -> Examples:
        examples = self.read(Files(paths, self.urls))
        return self._verified(examples, ", ".join(map(str, paths.values())))

    def _from_tfds(self) -> Examples:
        try:
            from model_zoo.data import tfds

            return self._verified(tfds.read(self), str(tfds_home() / self.name))
        except ImportError as error:
            raise DataError(
                f"Downloading {self.name} needs `pip install 'keras-demon[zoo,tensorflow]'`"
                f" ({error}). {self.by_hand()}"
            ) from error

    def by_hand(self) -> str:
        return (
            f"Or pass a data folder (--data-dir DIR), and put in {Path('DIR', self.name)}:"
            + self.listing(list(self.urls))
        )

    def _verified(self, examples: Examples, origin: str) -> Examples:
        whole = all(len(examples[name]["label"]) == size for name, size in self.sizes.items())
        if self.digest and whole and digest(examples) != self.digest:
            raise DataError(
                f"The examples in {origin} are not those of {self.name}. Replace them with:"
                + self.listing(list(self.urls))
            )
        return examples

    def _cached(self, origin: list[Any], make: Callable[[], Splits]) -> Splits:
        return cache.fetch(self.name, [self.encode.__name__, *origin], make)

    def _decode(self, paths: Mapping[str, Path]) -> Splits:
        return self.encode(self.from_files(paths))

    def _decode_apart(self, paths: Mapping[str, Path]) -> Splits:
        # Not multiprocessing, which would run the caller's script a second time.
        child = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as source; source.decode_piped()"],
            input=pickle.dumps((self, paths)),
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if child.returncode:
            raise DataError(f"Decoding {self.name} stopped with status {child.returncode}.")
        if isinstance(answer := pickle.loads(child.stdout), DataError):
            raise answer
        return answer


def decode_piped() -> None:
    source, paths = pickle.load(sys.stdin.buffer)
    try:
        answer = source._decode(paths)
    except DataError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)


def digest(examples: Examples) -> str:
    state = hashlib.sha256()
    for split in sorted(examples):
        for feature in sorted(examples[split]):
            state.update(np.ascontiguousarray(examples[split][feature]).data)
    return state.hexdigest()[:16]


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
