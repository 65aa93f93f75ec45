"""Quick digests of tensors."""

from typing import Any

import keras
import numpy as np
import xxhash


def as_array(value: Any) -> np.ndarray:
    """Perhaps without a copy."""
    if isinstance(value, keras.Variable):
        return np.asarray(value.numpy())
    is_tensor = not isinstance(value, np.ndarray) and keras.ops.is_tensor(value)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)


def digest_values(values: Any) -> str:
    """Equal for nests of arrays, tensors and variables that hold the same values."""
    hasher = xxhash.xxh3_128()
    for path, value in keras.tree.flatten_with_path(values):
        array = as_array(value)
        hasher.update(repr((path, array.dtype.name, array.shape)).encode())
        if array.dtype == object:
            hasher.update(repr(array.tolist()).encode())
        else:
            hasher.update(np.ravel(array).view("B").data)
    return hasher.hexdigest()


def digest_text(text: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode() if isinstance(text, str) else text)
