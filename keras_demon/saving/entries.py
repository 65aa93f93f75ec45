"""Between variables, which may be packed, and named arrays, which never are."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from keras_demon.checks import MAX_STEPS
from keras_demon.tensors import Shape, Variable, dtype_of


class Entry(NamedTuple):
    """A variable, and the names and shapes of the arrays that lie end to end in it.

    Names have no dots, which tf.train.Checkpoint writes and reads in different ways.
    """

    variable: Variable
    names: list[str]
    shapes: list[Shape]

    def split(self, value: np.ndarray) -> dict[str, np.ndarray]:
        ends = list(accumulate(map(math.prod, self.shapes)))
        parts = zip(self.names, np.split(np.ravel(value), ends[:-1]), self.shapes, strict=True)
        return {name: part.reshape(shape) for name, part, shape in parts}


def whole(name: str, variable: Variable) -> Entry:
    return Entry(variable, [name], [tuple(variable.shape)])


def shapes_of(entries: list[Entry]) -> dict[str, Shape]:
    return {n: s for entry in entries for n, s in zip(entry.names, entry.shapes, strict=True)}


def read(entries: list[Entry]) -> dict[str, np.ndarray]:
    return {n: x for entry in entries for n, x in entry.split(entry.variable.numpy()).items()}


def write(entries: list[Entry], arrays: Mapping[str, Any]) -> None:
    """Assign the arrays that are there; the others keep their values."""
    given = {}
    for name, shape in shapes_of(entries).items():
        if name in arrays:
            given[name] = np.asarray(arrays[name])
            if given[name].shape != shape:
                raise ValueError(
                    f"The saved {name} has shape {given[name].shape}, but must have {shape}."
                )
    for entry in entries:
        parts = given if all(name in given for name in entry.names) else read([entry]) | given
        flat = np.concatenate([parts[name].ravel() for name in entry.names])
        if dtype_of(entry.variable) == "int32":  # TensorFlow counts in 64 bits.
            flat = flat.clip(-MAX_STEPS, MAX_STEPS).astype("int32")
        entry.variable.assign(flat.reshape(tuple(entry.variable.shape)))
