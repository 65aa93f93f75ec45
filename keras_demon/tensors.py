"""The tensor type, and the precision that updates are worked out in."""

from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any  # A tensor of whichever backend Keras runs on.
Variable: TypeAlias = Any  # A `keras.Variable`, or a `tf.Variable` that a user trains directly.
Shape: TypeAlias = tuple[int, ...]


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def working_dtype(dtype: Any = None) -> str:
    """float32 at least: in 16 bits, 1e-8 rounds to 0 or 0.999 to 1."""
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


def path_of(weight: Variable) -> str:
    return getattr(weight, "path", None) or weight.name.replace(":", "_")


def without_model(path: str) -> str:
    """The model's own name is in a path or not, depending on how the model was built."""
    return path.partition("/")[2] if path.count("/") > 1 else path


def is_weight(candidate: Any) -> bool:
    return hasattr(candidate, "assign") and hasattr(candidate, "trainable")
