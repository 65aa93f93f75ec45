"""The tensor type, and the precision that updates are worked out in."""

from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any  # A tensor of whichever backend Keras runs on.
Variable: TypeAlias = Any  # A `keras.Variable`, or a `tf.Variable` that a user trains directly.


def working_dtype(dtype: Any = None) -> str:
    """float32 at least: in 16 bits, 1e-8 rounds to 0 or 0.999 to 1."""
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"
