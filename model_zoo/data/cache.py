"""Decoded data sets on disk, so that a load is a memory map.

Arrays are named by their content: however many ways they were reached, they are stored once.
A small JSON index for each origin says which arrays make up its splits.
"""

import hashlib
import json
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from model_zoo.splits import Splits, map_arrays

# Raise this when a reader or an encoder changes its result.
VERSION = 2


def home() -> Path:
    return Path(os.environ.get("KERAS_DEMON_CACHE") or "~/.cache/keras-demon").expanduser()


def fetch(name: str, key: list[Any], make: Callable[[], Splits]) -> Splits:
    """The splits stored under `key`; `make` is called if they are absent or damaged."""
    origin = hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:16]
    index = home() / name / f"{origin}.json"
    with suppress(OSError, ValueError, EOFError, KeyError, TypeError):
        return _load(index)
    splits = make()
    try:
        _store(index, splits)
    except OSError as error:
        warnings.warn(
            f"Cannot cache {name} ({error}). Set KERAS_DEMON_CACHE to a writable folder.",
            stacklevel=2,
        )
        return splits
    return _load(index)


def _load(index: Path) -> Splits:
    def open_array(file: str) -> np.ndarray:
        # Copy on write: callers may change their arrays, and the file stays as it is.
        return np.asarray(np.load(index.parent / file, mmap_mode="c", allow_pickle=False))

    stored = json.loads(index.read_bytes())
    stored["vocabularies"] = {name: tuple(s) for name, s in stored["vocabularies"].items()}
    return Splits(**stored).map(lambda split: map_arrays(open_array, split))


def _store(index: Path, splits: Splits) -> None:
    def save_array(array: np.ndarray) -> str:
        content = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        content.update(np.ascontiguousarray(array).data)
        path = index.parent / f"{content.hexdigest()[:16]}.npy"
        _replace(path, lambda file: np.save(file, array, allow_pickle=False))
        return path.name

    index.parent.mkdir(parents=True, exist_ok=True)
    stored = vars(splits.map(lambda split: map_arrays(save_array, split)))
    _replace(index, lambda file: file.write(json.dumps(stored).encode()))


def _replace(path: Path, write: Callable[[BinaryIO], Any]) -> None:
    """Write all or nothing, so that a kill or a second process never leaves half a file."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
