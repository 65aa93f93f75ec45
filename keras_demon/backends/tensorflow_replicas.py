"""TensorFlow's devices, and the ways that tf.distribute sums over them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_demon.backends.base import Device, F, Replicas, Site, Slices, T
from keras_demon.hooks import tensorflow_hooks
from keras_demon.tensors import Shape, Tensor, Variable


def as_function(function: Callable[..., Any], **options: bool) -> Any:
    # A partial has no code object, so TensorFlow does not count all optimizers' traces as one's.
    return tf.function(functools.partial(function), autograph=False, **options)


def unwrap(variable: Variable) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


class TensorFlowDevice(Device):
    """One of a strategy's local devices, which works on its own copy of each variable."""

    def __init__(self, strategy: Any, index: int, xla: bool) -> None:
        self._strategy, self._index, self.uses_xla = strategy, index, xla

    @property
    def is_cpu(self) -> bool:
        # Replicas work apart, without `merge_call`, only on GPUs.
        apart = (
            self._strategy.num_replicas_in_sync > 1 and not tf.distribute.in_cross_replica_context()
        )
        return not (apart or tf.config.list_logical_devices("GPU"))

    def own(self, variable: Variable) -> Any:
        variable = unwrap(variable)
        if not isinstance(variable, tf.distribute.DistributedValues):
            return variable
        return self._strategy.experimental_local_results(variable)[self._index]

    def read(self, variable: Variable) -> Tensor:
        return self.own(variable).value()

    def write(self, variable: Variable, value: Tensor) -> None:
        own = self.own(variable)
        own.assign(self.cast(value, own.dtype), read_value=False)

    def scope(self, site: Site) -> Any:
        return tf.device(site or self._strategy.extended.worker_devices[self._index])

    def compile(self, function: F) -> F:
        return as_function(function, jit_compile=True) if self.uses_xla else function

    def choose(self, condition: Tensor, then: Callable[[], T], other: Callable[[], T]) -> T:
        return tensorflow_hooks.smart_cond(condition, then, other)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)

    def dense(self, gradient: Tensor, shape: Shape) -> Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])

    def slices(self, gradient: Tensor) -> Slices | None:
        # Without XLA, writing some rows of a variable would make every later read copy it whole.
        if self.uses_xla and isinstance(gradient, tf.IndexedSlices):
            return Slices(gradient.indices, gradient.values)
        return None

    def pad(self, slices: Slices) -> Slices:
        if slices.indices.shape[0]:
            return slices
        count = tf.size(slices.indices)
        lengths = tf.constant([2**power for power in range(6, 31)])
        missing = tf.reduce_min(tf.where(lengths >= count, lengths, lengths[-1])) - count
        # A slice of zeros for row 0 changes nothing.
        return Slices(*(tf.pad(x, [[0, missing], *[[0, 0]] * (x.shape.rank - 1)]) for x in slices))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat([x if x.shape.rank == 1 else tf.reshape(x, [-1]) for x in tensors], 0)

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = tf.split(flat, [math.prod(shape) for shape in shapes])
        return [
            part if len(shape) == 1 else tf.reshape(part, shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]


class TensorFlowReplicas(Replicas):
    """All local devices at once (inside `merge_call`), or else the calling replica's alone."""

    def __init__(self, strategy: Any, indices: Sequence[int], xla: bool) -> None:
        super().__init__([TensorFlowDevice(strategy, index, xla) for index in indices])
        self._strategy = strategy
        self.count = strategy.num_replicas_in_sync

    @property
    def sums_slices(self) -> bool:
        # A replica sums by itself in a step that XLA compiles, and XLA cannot gather slices.
        return self.count == 1 or tf.distribute.in_cross_replica_context()

    def sum(self, gradients: list[list[Tensor]]) -> list[list[Tensor]]:
        if self.count == 1:
            return gradients
        if not tf.distribute.in_cross_replica_context():
            return [tf.distribute.get_replica_context().all_reduce("SUM", gradients[0])]
        columns = list(zip(*gradients, strict=True))
        # TensorFlow's gathering of slices branches on their number. One worker can do without it.
        is_whole = self.count == len(self.devices)
        by_hand = [is_whole and isinstance(column[0], tf.IndexedSlices) for column in columns]
        rest = (x for x, own in zip(columns, by_hand, strict=True) if not own)
        pairs = [(value, value) for value in map(tensorflow_hooks.PerReplica, rest)]
        reduced = iter(self._strategy.extended.batch_reduce_to("SUM", pairs) if pairs else ())
        sums = (
            self._join(column) if own else self._strategy.experimental_local_results(next(reduced))
            for column, own in zip(columns, by_hand, strict=True)
        )
        return [list(own) for own in zip(*sums, strict=True)]

    def _join(self, parts: Sequence[tf.IndexedSlices]) -> Iterator[tf.IndexedSlices]:
        """All replicas' slices, on each device."""
        for device in self.devices:
            with device.scope(None):
                values = tf.concat([part.values for part in parts], 0)
                indices = tf.concat([part.indices for part in parts], 0)
            yield tf.IndexedSlices(values, indices, parts[0].dense_shape)
