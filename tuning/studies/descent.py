"""Full-batch descent with a real optimizer, on a gradient worked out in NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np


def iterates(
    optimizer: Any, start: np.ndarray, gradient: Callable[[np.ndarray], np.ndarray], steps: int
) -> Iterator[np.ndarray]:
    """`start`, and the point after each of the steps."""
    weight = keras.Variable(start, dtype="float32")
    for _ in range(steps):
        point = np.array(weight.numpy(), "float64")
        yield point
        optimizer.apply([gradient(point).astype("float32")], [weight])
    yield np.array(weight.numpy(), "float64")
