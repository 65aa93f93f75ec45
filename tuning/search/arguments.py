"""The arguments of `search`, which are those of `keras.Model.fit`."""

import inspect
import math
from typing import Any

import keras
import numpy as np

from tuning import storage
from tuning.errors import UsageError
from tuning.search.fingerprint import Fingerprint

MAX_DEVICE_BYTES = 4 << 30

# What our loop does as `fit` would. With any other argument, `fit` itself trains.
_DATA = ("x", "y", "sample_weight", "validation_data")
_FOR_LOOP = {*_DATA, "validation_split", "batch_size", "validation_batch_size", "shuffle"}


def name_arguments(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `fit`, all by name."""
    bound = inspect.signature(keras.Model.fit).bind(None, *positional, **keywords)
    return {name: value for name, value in bound.arguments.items() if value is not None}


def describe_arguments(arguments: dict[str, Any]) -> str:
    """A digest that changes when the data or the way of training does."""

    def describe(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): describe(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [describe(each) for each in item]
        if isinstance(item, bool | int | float | str | None):
            return item
        if hasattr(item, "shape"):
            tensor = keras.ops.is_tensor(item)
            return storage.digest_arrays(
                keras.ops.convert_to_numpy(item) if tensor else np.asarray(item)
            )
        if hasattr(item, "element_spec"):
            return _describe_dataset(item)
        if inspect.isgenerator(item):
            return item.__qualname__
        if hasattr(item, "batch_sampler"):  # A torch DataLoader.
            return [item.batch_size, len(item), Fingerprint(vars(item.dataset)).stable]
        return Fingerprint(item).stable

    return storage.digest(describe(arguments))


def _describe_dataset(dataset: Any) -> Any:
    import tensorflow as tf

    try:
        return int(dataset.fingerprint())
    except tf.errors.OpError:  # It runs Python, or holds a resource.
        return [str(dataset.element_spec), int(dataset.cardinality())]


def with_length(arguments: dict[str, Any]) -> dict[str, Any]:
    """Count a tf.data.Dataset that does not know its length, since the horizon needs it."""
    x: Any = arguments.get("x")
    if not hasattr(x, "cardinality") or "steps_per_epoch" in arguments:
        return arguments
    import tensorflow as tf

    if x.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return arguments
    return arguments | {"x": x.apply(tf.data.experimental.assert_cardinality(sum(1 for _ in x)))}


def as_arrays(arguments: dict[str, Any]) -> tuple[Any, Any] | None:
    """The training and validation data, if our loop can take them."""
    training = tuple(arguments[name] for name in _DATA[:3] if name in arguments)
    held_out = arguments.get("validation_data")
    leaves = keras.tree.flatten([training, () if held_out is None else held_out])
    if (
        not _FOR_LOOP.issuperset(arguments)
        or ("sample_weight" in arguments and "y" not in arguments)
        or not all(isinstance(a, np.ndarray) and a.ndim and a.dtype.kind in "biuf" for a in leaves)
        or sum(array.nbytes for array in leaves) > MAX_DEVICE_BYTES
    ):
        return None
    size = _count(training, "x and y")
    share = arguments.get("validation_split")
    if held_out is not None:
        _count(held_out, "validation_data")
        return training, tuple(held_out) if isinstance(held_out, list | tuple) else (held_out,)
    if not share:
        return training, None
    cut = math.floor(size * (1 - share))  # As Keras does: the last examples are held out.
    if not 0 < cut < size:
        raise UsageError(f"validation_split={share} leaves none of {size} examples on one side.")
    parts = slice(cut), slice(cut, None)
    first, last = (keras.tree.map_structure(lambda a, part=p: a[part], training) for p in parts)
    return first, last


def _count(arrays: Any, name: str) -> int:
    sizes = sorted({len(array) for array in keras.tree.flatten(arrays)})
    if len(sizes) != 1 or sizes == [0]:
        raise UsageError(f"The arrays in {name} must have one length, above 0; got {sizes}.")
    return sizes[0]
