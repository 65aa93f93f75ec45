"""One training run under any strategy, with every option in one of three sets."""

import functools

import keras
import numpy as np
import tensorflow as tf

import keras_demon
from tests.keras_demon.support import examples, fit, small_model

OPTIONS = {
    "clipnorm": {
        "clipnorm": 0.05,
        "weight_decay": 0.5,
        "use_ema": True,
        "ema_momentum": 0.5,
        "ema_overwrite_frequency": 3,
    },
    "accumulation": {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2},
    "clipvalue": {"clipvalue": 0.02, "loss_scale_factor": 8.0},
}
UNEVEN_BATCH = 7


class NoMergeCall(tf.distribute.MirroredStrategy):
    """Takes the path that TensorFlow takes on GPUs under XLA."""

    def __init__(self, devices):
        super().__init__(devices)
        self.extended._use_merge_call = lambda: False


def mirrored(count, kind=tf.distribute.MirroredStrategy):
    return kind([f"CPU:{i}" for i in range(count)])


def prepare(strategy, name, options, wrap=lambda optimizer: optimizer, **arguments):
    with strategy.scope():
        model = small_model(constraint=keras.constraints.MaxNorm(0.8))
        arguments |= {"learning_rate": 0.01} | OPTIONS.get(options, {})
        model.compile(wrap(keras_demon.get(name, **arguments)), "mse")
    return model


def by_fit(strategy, name, options):
    model = prepare(strategy, name, options)
    fit(model, callbacks=[keras_demon.FitHorizon()])
    return model


def by_loop(strategy, name, options, wrap=tf.function):
    model = prepare(strategy, name, options, total_steps=4)

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - y)) / UNEVEN_BATCH
            loss = model.optimizer.scale_loss(loss)
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    step = wrap(lambda batch: strategy.run(replica_step, batch))
    # No distributed data set: closing its iterator can take TensorFlow a minute.
    for rows in np.arange(4 * UNEVEN_BATCH).reshape(4, -1):
        shares = np.array_split(rows, strategy.num_replicas_in_sync)
        step(strategy.experimental_distribute_values_from_function(_batch_of(shares)))
    return model


def _batch_of(shares):
    arrays = examples(4 * UNEVEN_BATCH)
    return lambda own: tuple(tf.constant(x[shares[own.replica_id_in_sync_group]]) for x in arrays)


@functools.cache
def on_one_device(driver, name, options):
    return driver(tf.distribute.get_strategy(), name, options).get_weights()


def copies(strategy, model):
    """The weights as each local device holds them."""
    held = [strategy.experimental_local_results(weight.value) for weight in model.weights]
    return [[np.array(x) for x in device] for device in zip(*held, strict=True)]
