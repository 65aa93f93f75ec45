"""Where batches come from: arrays that stay on the device, or a stream."""

import functools
import math
import warnings
from typing import Any, Protocol, TypeAlias

import keras
import numpy as np

from keras_demon.hooks import keras_hooks
from tuning.errors import UsageError
from tuning.loop import keras_internals

MAX_DEVICE_BYTES = 4 << 30

Logs: TypeAlias = dict[str, Any]


class Steps(Protocol):
    """Takes a model's training or test steps, and returns the last one's logs."""

    def on_rows(self, rows: np.ndarray, serial: int) -> Logs:
        """A step for each row of example indices. `serial` is a number for the first of them."""

    def on_stream(self, iterator: Any, count: int) -> tuple[int, Logs]:
        """Up to `count` steps. Also returns how many the iterator had."""


class Arrays:
    """`(x, y)` or `(x, y, sample_weight)`. The seed and the epoch fix the order, so it can seek."""

    def __init__(self, data: Any, batch_size: int, shuffle: bool = False) -> None:
        self.data, self.batch_size, self.shuffle = data, batch_size, shuffle
        self.size = len(keras.tree.flatten(data)[0])
        self.steps: int | None = math.ceil(self.size / batch_size)
        self._order, self._serial = np.arange(0), 0

    def inputs(self) -> tuple[Any, int | None]:
        """`x` and `batch_size`, as for `fit`."""
        return self.data[0] if isinstance(self.data, tuple) else self.data, self.batch_size

    def sample(self) -> Any:
        return keras.tree.map_structure(lambda array: array[: self.batch_size], self.data)

    def begin_epoch(self, seed: int = 0, epoch: int = 0) -> None:
        order = np.arange(self.size, dtype="int32")
        random = np.random.default_rng([seed, epoch])
        self._order = random.permutation(order) if self.shuffle else order
        self._serial = (seed << 31) + epoch * math.ceil(self.size / self.batch_size)

    def has_ended(self, batch: int) -> bool:
        return batch == self.steps

    def advance(self, steps: Steps, batch: int, count: int) -> tuple[int, Logs]:
        """Take up to `count` steps from `batch` on. Returns how many, and the last one's logs."""
        end = min(batch + count, self.steps or 0)
        indices = self._order[batch * self.batch_size : end * self.batch_size]
        whole = len(indices) // self.batch_size
        if whole:
            rows = indices[: whole * self.batch_size].reshape(whole, -1)
            return whole, steps.on_rows(rows, self._serial + batch)
        return 1, steps.on_rows(indices[None], self._serial + batch)

    def cut(self, steps: int) -> None:
        """End each epoch after so many steps."""
        self.steps = steps

    def end_epoch(self) -> None: ...

    def rewind(self) -> None: ...


class Stream:
    """Anything else that `fit` takes, read as `fit` reads it.

    With `steps_per_epoch`, an epoch goes on where the last one stopped. `source` is the user's data
    set, and None for arrays.
    """

    def __init__(self, x: Any, adapter: Any, steps_per_epoch: int | None) -> None:
        self._x, self.adapter, self.steps_per_epoch = x, adapter, steps_per_epoch
        self.source = None if keras_internals.are_arrays((x, None, None)) else x
        self._length = adapter.num_batches
        self.steps: int | None = steps_per_epoch or self._length
        self._iterator: Any = None
        self._taken = 0

    @functools.cached_property
    def dataset(self) -> Any:
        return self.adapter.get_tf_dataset()

    def inputs(self) -> tuple[Any, int | None]:
        return self._x, self.adapter.batch_size

    def sample(self) -> Any:
        for batch in keras_hooks.look_through(self.adapter):
            return batch
        raise UsageError("The data set is empty.")

    def begin_epoch(self, seed: int = 0, epoch: int = 0) -> None:
        self.adapter.on_epoch_begin()
        if self._iterator is None or not self.steps_per_epoch or self._taken == self._length:
            self._iterator, self._taken = iter(self._batches()), 0

    def _batches(self) -> Any:
        if keras.backend.backend() == "jax":
            return self.adapter.get_jax_iterator()
        is_torch = keras.backend.backend() == "torch"
        return self.adapter.get_torch_dataloader() if is_torch else self.dataset

    def has_ended(self, batch: int) -> bool:
        return self._iterator is None or batch == (self.steps_per_epoch or self._length)

    def advance(self, steps: Steps, batch: int, count: int) -> tuple[int, Logs]:
        if limit := self.steps_per_epoch or self._length:
            count = min(count, limit - batch)
        done, logs = steps.on_stream(self._iterator, count)
        self._taken += done
        if done < count:
            self._iterator = None
            if self.steps_per_epoch:
                warnings.warn("The data ran out before the epoch's last step.", stacklevel=2)
        return done, logs

    def cut(self, steps: int) -> None:
        self.steps = self.steps_per_epoch = steps

    def end_epoch(self) -> None:
        self.adapter.on_epoch_end()

    def rewind(self) -> None:
        """What `fit` and `evaluate` do to a data set before they start."""
        self._iterator = None
        self.adapter.on_epoch_end()


Feed: TypeAlias = Arrays | Stream


def open_feed(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    shuffle: Any = False,
    class_weight: Any = None,
) -> Feed:
    """The feed for `fit`'s `x, y, sample_weight`."""
    options = {"steps_per_epoch": steps, "shuffle": shuffle, "class_weight": class_weight}
    if not keras_internals.are_arrays(data):
        return Stream(data[0], keras_hooks.data_adapter(*data, **options), steps)
    leaves = [array for array in keras.tree.flatten(data) if array is not None]
    size = count_examples(data)
    adapter = keras_hooks.data_adapter(*data, batch_size=batch_size, **options)
    if shuffle != "batch" and steps in (None, adapter.num_batches) and _suit_a_device(leaves):
        # As one batch, Keras converts data frames and floats, and turns classes into weights.
        whole = keras_hooks.data_adapter(*data, batch_size=size, class_weight=class_weight)
        arrays = next(whole.get_numpy_iterator())
        if all(np.asarray(each).dtype.kind in "biuf" for each in keras.tree.flatten(arrays)):
            return Arrays(keras.tree.lists_to_tuples(arrays), adapter.batch_size, bool(shuffle))
    return Stream(data[0], adapter, steps)


def count_examples(arrays: Any) -> int:
    leaves = (array for array in keras.tree.flatten(arrays) if array is not None)
    sizes = sorted({array.shape[0] if len(array.shape) else 0 for array in leaves})
    if len(sizes) != 1 or sizes == [0]:
        raise UsageError(f"The arrays of a data set must have one length, above 0; got {sizes}.")
    return int(sizes[0])


def _suit_a_device(leaves: list[Any]) -> bool:
    """Whether they are dense, and small enough."""
    dense = all(hasattr(array, "__array__") and None not in array.shape for array in leaves)
    return (
        dense
        and sum(math.prod(array.shape) * min(getattr(array, "itemsize", 4), 4) for array in leaves)
        <= MAX_DEVICE_BYTES
    )


def to_device(arrays: Any) -> Any:
    """A nest of arrays as tensors, with floats in Keras's default type as `fit` makes them."""

    def convert(array: np.ndarray) -> Any:
        floats = np.asarray(array).dtype.kind == "f"
        return keras.ops.convert_to_tensor(array, keras.config.floatx() if floats else None)

    return keras.tree.map_structure(convert, arrays)
