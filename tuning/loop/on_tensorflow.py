"""Steps on TensorFlow: one graph that loops over batches, and takes any model's variables."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tuning.loop import feeds, programs, randomness, tensorflow_internals
from tuning.loop.digests import digest_values
from tuning.loop.feeds import Arrays, Feed, Logs
from tuning.loop.programs import Programs, Trace
from tuning.loop.tensorflow_graphs import Graph

# TensorFlow never frees an XLA program, so a search compiles only so many optimizer updates.
MAX_XLA_PROGRAMS = 64
# GPUs have no kernel that gathers these, and TensorFlow keeps int32 on the host.
_GATHERED_BY_XLA = (tf.uint8, tf.int8, tf.int16, tf.uint16, tf.uint32)


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


class DeviceArrays:
    """A nest of arrays on the device, and a gather that stays there."""

    def __init__(self, arrays: Any) -> None:
        self.tensors = tf.nest.map_structure(self._place, arrays)
        flat = zip(tf.nest.flatten(arrays), tf.nest.flatten(self.tensors), strict=True)
        self.dtypes = [tf.int32 if a.dtype == np.int32 else tensor.dtype for a, tensor in flat]

    @staticmethod
    def _place(array: np.ndarray) -> Any:
        if has_gpu():
            return tf.identity(feeds.to_device(array.view("u4") if array.dtype == "i4" else array))
        # On a lone CPU, a tensor can lie over the array's own memory, as on JAX and torch.
        shareable = array.flags.carray and array.size and array.ctypes.data % 64 == 0
        exact = array.dtype.kind in "iu" or array.dtype == keras.config.floatx()
        if shareable and exact and len(tf.config.list_logical_devices()) == 1:
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return feeds.to_device(array)

    def specs(self, rows: int | None) -> Any:
        """Those of a batch."""
        flat = zip(tf.nest.flatten(self.tensors), self.dtypes, strict=True)
        specs = [tf.TensorSpec([rows, *tensor.shape[1:]], dtype) for tensor, dtype in flat]
        return tf.nest.pack_sequence_as(self.tensors, specs)

    def gatherer(self) -> Callable[[Any, Any], Any]:
        """A function of `tensors` and indices. It holds no data, as programs outlive theirs."""
        dtypes = self.dtypes

        def gather(tensors: Any, indices: Any) -> Any:
            flat = zip(tf.nest.flatten(tensors), dtypes, strict=True)
            rows = [tf.cast(tf.gather(tensor, indices), dtype) for tensor, dtype in flat]
            return tf.nest.pack_sequence_as(tensors, rows)

        by_xla = any(each.dtype in _GATHERED_BY_XLA for each in tf.nest.flatten(self.tensors))
        return tf.function(gather, jit_compile=True, autograph=False) if by_xla else gather


class _Program(NamedTuple):
    function: Any
    captures: list[Any]  # A place in the list of a model's resources, or else a constant.


class Steps:
    def __init__(self, model: keras.Model, feed: Feed, training: bool, kept: Programs) -> None:
        self._model, self._training, self._kept = model, training, kept
        self._step = model.train_step if training else model.test_step
        if isinstance(feed, Arrays):
            self._arrays = DeviceArrays(feed.data)
            # With a short last batch to come, one trace of unknown width serves both sizes.
            even = feed.size % feed.batch_size == 0 or feed.size < feed.batch_size
            self._width = min(feed.batch_size, feed.size) if even else None
            self._batch = self._arrays.specs(self._width)
            whole = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), self._arrays.tensors
            )
            self._inputs = [whole, tf.TensorSpec([None, self._width], tf.int32)]
            self._loop: Any = functools.partial(_loop_over_rows, self._arrays.gatherer())
        else:
            self._batch = feed.dataset.element_spec
            _check_shapes(self._batch, feed)
            self._inputs = [tf.data.IteratorSpec(self._batch), tf.TensorSpec([], tf.int32)]
            self._loop = _loop_over_stream
        with randomness.undisturbed(), programs.sketched_updates(model):
            self._graph = Graph(*tensorflow_internals.scratch_graph(self._step, self._batch))

    def trace(self, sample: Any) -> Trace:
        graph = self._graph
        outside = graph.values_outside(v.handle for v in programs.own_variables(self._model))
        if graph.digest is None or outside is None:
            return Trace(None)
        are_tables = all(isinstance(value, tuple) for value in outside)
        return Trace(graph.digest + digest_values(outside), are_tables and not graph.draws)

    def on_rows(self, rows: np.ndarray, serial: int) -> Logs:
        return self._call(self._arrays.tensors, tf.constant(rows))[1]

    def on_stream(self, iterator: Any, count: int) -> tuple[int, Logs]:
        done, logs = self._call(iterator, tf.constant(count))
        return int(done), logs

    def _call(self, *inputs: Any) -> tuple[Any, Logs]:
        function, captures = self.bound
        function.set_external_captures(captures)
        return tuple(function(*inputs))

    @functools.cached_property
    def bound(self) -> tuple[Any, list[Any]]:
        """A program for this trace, and this model's resources in the order that it takes them."""
        model, graph = self._model, self._graph
        signed = programs.signed_optimizers(model) if self._training else []
        resources = [*graph.captures, *(v.handle for each in signed for v in each.variables)]
        places = {id(tensor): place for place, tensor in enumerate(resources)}
        key: Any = (
            graph.digest,
            repr(self._inputs),
            programs.signatures(model) if self._training else model.jit_compile,
            tuple(places[id(tensor)] for tensor in resources),
        )
        if (program := self._kept.get(key)) is None:
            if self._kept.compiled >= MAX_XLA_PROGRAMS:
                for optimizer in signed:
                    optimizer.jit_compile = optimizer.jit_compile is True
            function = self._compile()
            captures = [places.get(id(tensor), tensor) for tensor in function.captured_inputs]
            unmatched = any(getattr(each, "dtype", None) == tf.resource for each in captures)
            shared = graph.digest and not (graph.draws or unmatched)
            program = _Program(function, captures)
            self._kept.add(key if shared else None, program, model)
        captures = [resources[each] if isinstance(each, int) else each for each in program.captures]
        return program.function, captures

    def _compile(self) -> Any:
        # XLA gets the step alone: inside an XLA loop, convolutions are 20 times slower on a CPU.
        step = tf.function(self._step, jit_compile=bool(self._model.jit_compile), autograph=False)
        loop = functools.partial(self._loop, step.get_concrete_function(self._batch))
        return tf.function(lambda *inputs: loop(*inputs), autograph=False).get_concrete_function(
            *self._inputs
        )


def _check_shapes(specs: Any, feed: Feed) -> None:
    """`fit` traces with a real batch's shapes, and losses treat an axis of length 1 apart."""
    flat = tf.nest.flatten(specs)
    if not all(isinstance(spec, tf.TensorSpec) and spec.shape.rank for spec in flat):
        raise NotImplementedError("its batches are not dense tensors of a known rank")
    if any(None in spec.shape[1:] for spec in flat):
        with randomness.undisturbed():
            batch = tf.nest.flatten(feed.sample())
        for spec, array in zip(flat, batch, strict=True):
            if (None, 1) in zip(spec.shape[1:], array.shape[1:], strict=True):
                raise NotImplementedError("its data set does not know the shape of a batch")


def _repeat(step: Any, goes_on: Any, body: Any, *state: Any) -> tuple[Any, Any]:
    """`body(count, *state)` returns a step's logs and the next state, while `goes_on`."""

    def turn(count: Any, logs: Any, *state: Any) -> Any:
        return count + 1, *body(count, *state)

    logs = step.structured_outputs
    blank = tf.nest.map_structure(lambda x: tf.zeros([n or 0 for n in x.shape], x.dtype), logs)
    count, last, *_ = tf.while_loop(
        lambda count, _, *state: goes_on(count, *state),
        turn,
        (0, blank, *state),  # An int32 stays on the host, which then need not wait for the device.
        (
            tf.TensorShape([]),
            tf.nest.map_structure(lambda x: x.shape, logs),
            *map(tf.type_spec_from_value, state),
        ),
        parallel_iterations=1,
    )
    return count, last


def _loop_over_rows(gather: Any, step: Any, tensors: Any, rows: Any) -> Any:
    total = tf.shape(rows)[0]
    return _repeat(step, lambda i: i < total, lambda i: (step(gather(tensors, rows[i])),))


def _loop_over_stream(step: Any, iterator: Any, count: Any) -> Any:
    def body(i: Any, batch: Any) -> Any:
        logs = step(batch.get_value())
        # A batch read ahead at the end would be lost.
        more = tf.cond(i + 1 < count, iterator.get_next_as_optional, lambda: batch)
        return logs, more

    def goes_on(i: Any, batch: Any) -> Any:
        return (i < count) & batch.has_value()

    return _repeat(step, goes_on, body, iterator.get_next_as_optional())
