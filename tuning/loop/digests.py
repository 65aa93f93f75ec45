"""Quick digests of tensors."""

from typing import Any

import keras
import numpy as np
import xxhash


def digest_values(values: Any) -> str:
    """Equal for nests of arrays, tensors and variables that hold the same values."""
    hasher = xxhash.xxh3_128()
    for path, value in keras.tree.flatten_with_path(values):
        is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
        array = np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)
        hasher.update(repr((path, array.dtype.name, array.shape)).encode())
        if array.dtype == object:
            hasher.update(repr(array.tolist()).encode())
        else:
            hasher.update(np.ravel(array).view("B").data)
    return hasher.hexdigest()


def digest_text(text: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode() if isinstance(text, str) else text)
