"""Keeps the compiled programs that later runs may use again, in bounded memory."""

import gc
import math
from collections.abc import Hashable
from typing import Generic, TypeVar

import keras

T = TypeVar("T")

MAX_PROGRAMS = 8
MAX_BYTES = 2 << 30
_GARBAGE_BYTES = 64 << 20
_MODEL_OVERHEAD_BYTES = 2 << 20


class Programs(Generic[T]):
    """The most recently used, by whatever decides their trace."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[T, int]] = {}
        self._garbage = 0

    def get(self, key: Hashable) -> T | None:
        if key not in self._kept:
            return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def add(self, key: Hashable, program: T, model: keras.Model) -> None:
        self._kept[key] = program, _bytes(model)
        while len(self._kept) > 1 and (
            len(self._kept) > MAX_PROGRAMS
            or sum(size for _, size in self._kept.values()) > MAX_BYTES
        ):
            del self._kept[next(iter(self._kept))]
            self._garbage += _GARBAGE_BYTES

    def note_garbage(self, model: keras.Model) -> None:
        """Call this for each model built. Python's collector does not see how big a tensor is,
        and a full collection costs more than a short trial, so it runs when enough has piled up."""
        if self._garbage >= _GARBAGE_BYTES:
            gc.collect()
            self._garbage = 0
        self._garbage += _bytes(model) + _MODEL_OVERHEAD_BYTES


def _bytes(model: keras.Model) -> int:
    """About what training holds: float32 weights and two slots."""
    return 12 * sum(math.prod(variable.shape) for variable in model.variables)
