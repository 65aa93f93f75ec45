"""A trace is equal just for models that compute the same thing."""

import functools
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_demon
from tests.tuning.support import BACKEND, X
from tuning.loop import programs, randomness
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays

pytestmark = pytest.mark.every_backend

config = types.ModuleType("users_config")


def model_with(layer=None, *, rate=0.1, loss="mse", optimizer=None, **compile_arguments):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, (layer or layers.Identity())(layers.Dense(4)(inputs)))
    optimizer = optimizer or keras_demon.DemonAdam(rate, total_steps=9)
    model.compile(optimizer, loss, **compile_arguments)
    return model


def trace(build, *arguments, seed=0):
    randomness.set_seed(seed)
    model, feed = build(*arguments), Arrays((X[:8], X[:8]), 8)
    before = model.get_weights()
    digest = Loop(model, feed).steps(training=True).trace(feed.sample()).digest
    np.testing.assert_equal(model.get_weights(), before)
    return digest and (digest, programs.signatures(model))


def in_module(value):
    config.scale = value
    return model_with(layers.Lambda(lambda x: x * vars(config)["scale"]))


def in_array(value):
    weights = np.where(np.arange(400) == 200, value, 0).astype("float32").reshape(100, 4)
    return model_with(loss=lambda y, out: (y - out) ** 2 * ops.max(weights, axis=0))


def in_gradient(value):
    @ops.custom_gradient
    def reverse(x):
        def gradient(*given, upstream=None):
            return -value * (given[0] if upstream is None else upstream)

        return x * 1, gradient

    return model_with(layers.Lambda(reverse, output_shape=(4,)))


def in_variable(value):
    weight = keras.Variable(value, trainable=False)
    return model_with(loss=lambda y, out: weight * (y - out) ** 2)


def dense(**options):
    return model_with(layers.Dense(4, **options))


HIDING_PLACES = {
    "dropout": lambda value: model_with(layers.Dropout(value)),
    "regularizer": lambda value: dense(kernel_regularizer=keras.regularizers.L2(value)),
    "constraint": lambda value: dense(kernel_constraint=keras.constraints.MaxNorm(value)),
    "partial": lambda v: dense(activation=functools.partial(ops.leaky_relu, negative_slope=v)),
    "wiring": lambda value: model_with(lambda x: x - (-x) if value > 0.2 else (-x) - x),
    "frozen": lambda value: dense(trainable=value > 0.2),
    "loss": lambda value: model_with(loss=keras.losses.Huber(value)),
    "metric": lambda value: model_with(metrics=[keras.metrics.BinaryAccuracy(threshold=value)]),
    "stock momentum": lambda value: model_with(optimizer=keras.optimizers.SGD(momentum=value)),
    "stock schedule": lambda v: model_with(rate=keras.optimizers.schedules.CosineDecay(v, 10)),
    "option": lambda v: model_with(optimizer=keras_demon.Adam(amsgrad=v > 0.2)),
    **{each.__name__: each for each in (in_module, in_array, in_gradient, in_variable)},
}
if BACKEND == "torch":
    import torch

    HIDING_PLACES["torch module"] = lambda value: model_with(
        layers.TorchModuleWrapper(torch.nn.LeakyReLU(value), output_shape=(None, 4))
    )


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_constant_is_seen_wherever_it_hides(place):
    first, again, other = (trace(HIDING_PLACES[place], value) for value in (0.1, 0.1, 0.3))
    assert first is not None
    assert first == again != other


def test_rates_seeds_and_names_are_not():
    def build(rate):
        def middle(x):
            x = layers.Dropout(0.1)(layers.BatchNormalization()(layers.Reshape((2, 2))(x)))
            x = layers.MultiHeadAttention(1, 2)(x, layers.Conv1D(2, 1)(x))
            return layers.LSTM(4)(x)

        return model_with(middle, rate=rate)

    assert trace(build, 0.1, seed=0) == trace(build, 0.2, seed=1) is not None


@pytest.mark.backend("tensorflow", "jax")
def test_a_step_that_calls_python_is_no_evidence():
    def double(y):
        if BACKEND == "jax":
            import jax

            return jax.pure_callback(lambda y: 2 * y, jax.ShapeDtypeStruct(y.shape, y.dtype), y)
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(lambda y: 2 * y, [y], y.dtype), y.shape)

    assert trace(lambda: model_with(loss=lambda y, out: (double(y) - out) ** 2)) is None


@pytest.mark.backend("tensorflow")
def test_a_vocabulary_is_seen():
    def words(vocabulary):
        model = keras.Sequential([keras.Input((1,), dtype="int64")])
        model.add(layers.IntegerLookup(vocabulary=vocabulary, output_mode="multi_hot"))
        model.add(layers.Dense(1))
        model.compile("sgd", "mse")
        feed = Arrays((np.ones((4, 1), "int64"), X[:4, :1]), 4)
        return Loop(model, feed).steps(training=True).trace(feed.sample())

    assert words([1, 2]) == words([1, 2]) != words([2, 1])
    assert words([1, 2]).digest is not None
