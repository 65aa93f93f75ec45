"""Steps on several TensorFlow devices, or on a cluster, with the result of one device.

The mirrored model is a private copy. State goes into it before each burst of steps and comes
back after, so evaluation, callbacks and checkpoints only ever meet an ordinary model.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from model_zoo import state
from tuning.errors import UsageError
from tuning.loop import keras_internals as hooks
from tuning.loop.on_tensorflow import gather


class MirroredSteps:
    """`build()` makes a compiled model like `model`, with an optimizer like its own."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        build: Callable[[], keras.Model],
        model: keras.Model,
        data: Any,
        batch_size: int,
        training: bool,
    ) -> None:
        self._strategy, self._model, self._data = strategy, model, data
        share = math.ceil(batch_size / strategy.num_replicas_in_sync)
        with strategy.scope():
            self._copy = build()
            hooks.build_for(self._copy, data, share)
        self._pairs = list(zip(_variables(model), _variables(self._copy), strict=True))
        self._streams = [v for v in self._copy.variables if v.name == "seed_generator_state"]
        self._seen = 0
        self._step = tf.function(self._step_on_all, autograph=False)
        self._mean_statistics = self._mean(lambda: [v.value + 0 for v in _statistics(self._copy)])
        self._mean_place = self._mean(tf.identity)

    def __call__(self, batches: np.ndarray, serial: int) -> None:
        self._check_agreement(serial)
        for own, mirrored in self._pairs:
            mirrored.assign(own.value)
        if self._seen % len(tf.nest.flatten(self._data)[0]) == 0:
            state.clear_carried(self._copy)  # An epoch starts; a run resumes nowhere else.
        self._seen += batches.size
        losses = [self._step(self._data, tf.constant(indices)) for indices in batches]
        self._model.metrics[0].update_state(tf.reduce_mean(losses), sample_weight=batches.size)
        for own, mirrored in self._pairs:
            own.assign(self._strategy.experimental_local_results(mirrored.value)[0])
        # Each replica has moving statistics of its own; workers must agree on one model.
        for own, mean in zip(_statistics(self._model), self._mean_statistics(), strict=True):
            own.assign(mean)

    def _step_on_all(self, data: Any, indices: Any) -> Any:
        """Pad the batch to equal shares with repeated examples that weigh nothing."""
        size, replicas = indices.shape[0], self._strategy.num_replicas_in_sync
        slots = np.arange(math.ceil(size / replicas) * replicas).reshape(replicas, -1)
        shares = gather(data, tf.gather(indices, slots % size))
        weights = (slots < size)[..., None] * slots.size / size if slots.size > size else None
        losses = self._strategy.run(self._step_on_replica, (shares, weights))
        return self._strategy.reduce("SUM", losses, axis=None)

    def _step_on_replica(self, shares: Any, weights: np.ndarray | None) -> Any:
        model = self._copy
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        x, y = gather(shares, replica)
        weight = None if weights is None else tf.gather(weights.astype("float32"), replica)
        # Mirrored streams would give every replica the same dropout masks and noise.
        offset = tf.cast(replica, tf.int64) * tf.constant([1_000_003, 0], tf.int64)
        for stream in self._streams:
            stream.assign_add(offset)
        with tf.GradientTape() as tape:
            # Keras divides the loss by the number of replicas.
            loss = model.compute_loss(x, y, model(x, training=True), weight)
            scaled = model.optimizer.scale_loss(loss)
        for stream in self._streams:
            stream.assign_sub(offset)
        gradients = tape.gradient(scaled, model.trainable_weights)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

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
