"""Steps on several TensorFlow devices, or on a cluster, with the result of one device.

The mirrored model is a private copy. State goes into it before each burst of steps and comes
back after, so evaluation, callbacks and checkpoints only ever meet an ordinary model.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from model_zoo import state
from tuning.errors import UsageError
from tuning.loop import keras_internals
from tuning.loop.feeds import Arrays, Logs
from tuning.loop.on_tensorflow import DeviceArrays
from tuning.loop.programs import Programs, Trace


class MirroredSteps:
    """`build()` makes a compiled model like `model`, with an optimizer like its own.

    A batch that does not divide among the replicas is padded with examples that weigh nothing. A
    model's own steps and metrics might not heed weights, so then every replica takes all of it.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        build: Callable[[], keras.Model],
        model: keras.Model,
        feed: Arrays,
        training: bool,
        kept: Programs,
    ) -> None:
        self._strategy, self._model, self._size = strategy, model, feed.size
        self._replicas = strategy.num_replicas_in_sync
        self._arrays = DeviceArrays(feed.data)
        self._gather = self._arrays.gatherer()
        keras_internals.build_for(model, feed.sample())
        with strategy.scope():
            self._copy = build()
            keras_internals.build_for(self._copy, feed.sample())
        self._is_own = keras_internals.has_own_steps(model) or len(model.metrics) > 1
        self._pairs = list(zip(_variables(model), _variables(self._copy), strict=True))
        self._streams = [v for v in self._copy.variables if v.name == "seed_generator_state"]
        self._seen = 0
        # Keras turns XLA off under a strategy, as summing over replicas may not lie within it.
        self.gradients = tf.function(
            self._gradients, jit_compile=bool(model.jit_compile), autograph=False
        )
        self.step = tf.function(self._step_on_all, autograph=False)
        self._mean_statistics = self._mean(lambda: [v.value + 0 for v in _statistics(self._copy)])
        self._mean_place = self._mean(tf.identity)

    def trace(self, sample: Any) -> Trace:
        return Trace(None)

    def on_stream(self, iterator: Any, count: int) -> tuple[int, Logs]:
        raise UsageError("Several devices take arrays, not a stream.")

    def on_rows(self, rows: np.ndarray, serial: int) -> Logs:
        self._check_agreement(serial)
        for own, mirrored in self._pairs:
            mirrored.assign(own.value)
        if self._seen % self._size == 0:
            state.clear_carried(self._copy)  # An epoch starts; a run resumes nowhere else.
        self._seen += rows.size
        self._copy.reset_metrics()
        logs = [self.step(self._arrays.tensors, tf.constant(indices)) for indices in rows]
        for own, mirrored in self._pairs:
            own.assign(self._strategy.experimental_local_results(mirrored.value)[0])
        # Each replica has moving statistics of its own; workers must agree on one model.
        for own, mean in zip(_statistics(self._model), self._mean_statistics(), strict=True):
            own.assign(mean)
        if self._is_own:
            repeats = self._replicas if rows.shape[1] % self._replicas else 1
            pairs = zip(self._model.metrics_variables, self._copy.metrics_variables, strict=True)
            for own, mirrored in pairs:
                own.assign_add(mirrored.numpy() / repeats)
        else:
            loss = tf.reduce_mean([each["loss"] for each in logs])
            self._model.metrics[0].update_state(loss, sample_weight=rows.size)
        totals = self._model.get_metrics_result()
        return {name: totals.get(name, value) for name, value in logs[-1].items()}

    def _step_on_all(self, data: Any, indices: Any) -> Logs:
        size, replicas = indices.shape[0], self._replicas
        share = size if self._is_own and size % replicas else math.ceil(size / replicas)
        slots = np.arange(share * replicas).reshape(replicas, share)
        padded = slots.size > size and not self._is_own
        weights = ((slots < size) * slots.size / size).astype("float32")[..., None]

        def share_of(context: Any) -> Any:
            replica = context.replica_id_in_sync_group
            batch = self._gather(data, tf.gather(indices, slots[replica] % size))
            return batch, tf.constant(weights[replica]) if padded else None

        shares = self._strategy.experimental_distribute_values_from_function(share_of)
        logs = self._strategy.run(self._own_step if self._is_own else self._stock_step, shares)
        return {name: self._strategy.reduce("MEAN", x, axis=None) for name, x in logs.items()}

    def _own_step(self, batch: Any, weights: None) -> Logs:
        with self._own_streams():
            return {name: tf.cast(x, "float32") for name, x in self._copy.train_step(batch).items()}

    def _stock_step(self, batch: Any, weights: Any) -> Logs:
        with self._own_streams():
            loss, gradients = self.gradients(batch, weights)
        self._copy.optimizer.apply(gradients, self._copy.trainable_weights)
        return {"loss": loss * self._replicas}  # Keras divides it by their number.

    def _gradients(self, batch: Any, weights: Any) -> Any:
        model, (x, y) = self._copy, batch
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), weights)
            scaled = model.optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, model.trainable_weights)

    @contextlib.contextmanager
    def _own_streams(self) -> Iterator[None]:
        """Mirrored streams would give every replica the same dropout masks and noise."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        offset = tf.cast(replica, tf.int64) * tf.constant([1_000_003, 0], tf.int64)
        for stream in self._streams:
            stream.assign_add(offset)
        yield
        for stream in self._streams:
            stream.assign_sub(offset)

    def _check_agreement(self, serial: int) -> None:
        place = np.array(divmod(serial, 1 << 31), "float64")
        if not np.allclose(self._mean_place(tf.constant(place)), place, rtol=1e-12):
            raise UsageError(
                "The workers are not at the same point of the same run. Give each the same "
                "arguments, and one --out folder that all of them can read."
            )

    def _mean(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, run on every replica and averaged."""

        def mean(*arguments: Any) -> Any:
            values = self._strategy.run(function, arguments)
            return tf.nest.map_structure(lambda v: self._strategy.reduce("MEAN", v, None), values)

        return tf.function(mean, autograph=False)


def _variables(model: keras.Model) -> list[keras.Variable]:
    return [v for v in model.variables if v.name != state.CARRIED] + model.optimizer.variables


def _statistics(model: keras.Model) -> list[keras.Variable]:
    weights = model.non_trainable_weights
    return [v for v in weights if v.name != state.CARRIED and "float" in v.dtype]
