"""Files that are whole or absent, whenever a process dies or a disk fills."""

import contextlib
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuning.errors import UsageError

LOCK = ".lock"
_PARTIAL = ".partial-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place of `path` only on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The lock dies with its process."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another process is writing to {folder}.") from None
    with lock:
        yield


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left behind. Nobody else may be writing."""
    for path in folder.rglob(f"{_PARTIAL}*"):
        path.unlink()


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(_finite(content), indent=1) + "\n", encoding="utf-8")


def digest(content: Any) -> str:
    """A short name for anything that JSON can hold, the same in every process."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def digest_arrays(arrays: Any) -> str:
    """The same for a nest of arrays."""
    import keras
    import numpy as np

    def describe(array: Any) -> Any:
        array = np.asarray(array)
        if array.dtype == object:
            return array.astype(str).tolist()
        return [
            array.dtype.str,
            array.shape,
            hashlib.sha256(np.ravel(array).view("B").data).hexdigest(),
        ]

    return digest([describe(array) for array in keras.tree.flatten(arrays)])


def _finite(content: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_finite(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
