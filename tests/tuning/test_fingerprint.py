import functools
import types

import keras
import numpy as np
import pytest
from keras import layers

import keras_demon
from tuning.loop import keras_internals as hooks
from tuning.search.fingerprint import Fingerprint

pytestmark = pytest.mark.backend("tensorflow", "jax")

SCALE = 1.0
config = types.ModuleType("users_config")


class Scaled(layers.Layer):
    """Its factor is in no config."""

    factor = 1.0

    def call(self, x):
        return x * self.factor


def model_with(layer=None, *, rate=0.1, seed=0, loss="mse", optimizer=None, **compile_arguments):
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((4,))
    outputs = (layer or layers.Identity())(layers.Dense(4)(inputs))
    model = keras.Model(inputs, outputs)
    model.compile(optimizer or keras_demon.DemonAdam(rate), loss, **compile_arguments)
    return model


def program(build, *arguments):
    hooks.restart_names()
    return Fingerprint(build(*arguments)).program


def in_attribute(value):
    layer = Scaled()
    layer.factor = value
    return model_with(layer)


def in_class(value):
    return model_with(type("Own", (Scaled,), {"factor": value})())


def in_global(value):
    global SCALE
    SCALE = value
    return model_with(layers.Lambda(lambda x: x * SCALE))


def in_module(value):
    config.scale = value
    return model_with(layers.Lambda(lambda x: x * config.scale))


def in_array(value):
    weights = np.full(4, value, "float32")
    return model_with(loss=lambda y, out: (y - out) ** 2 * weights)


HIDING_PLACES = {
    "dropout": lambda value: model_with(layers.Dropout(value)),
    "regularizer": lambda v: model_with(
        layers.Dense(4, kernel_regularizer=keras.regularizers.L2(v))
    ),
    "constraint": lambda v: model_with(
        layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(v))
    ),
    "closure": lambda value: model_with(layers.Lambda(lambda x: x * value)),
    "default": lambda value: model_with(layers.Lambda(lambda x, by=value: x * by)),
    "partial": lambda v: model_with(
        layers.Activation(functools.partial(keras.ops.leaky_relu, negative_slope=v))
    ),
    "operation": lambda value: model_with(lambda x: x * value),
    "wiring": lambda value: model_with(lambda x: x - (-x) if value > 0.2 else (-x) - x),
    "frozen": lambda value: model_with(layers.Dense(4, trainable=value > 0.2)),
    "loss": lambda value: model_with(loss=keras.losses.Huber(value)),
    "loss weight": lambda value: model_with(loss_weights=[value]),
    "metric": lambda value: model_with(metrics=[keras.metrics.BinaryAccuracy(threshold=value)]),
    "stock momentum": lambda value: model_with(optimizer=keras.optimizers.SGD(momentum=value)),
    "stock schedule": lambda v: model_with(rate=keras.optimizers.schedules.CosineDecay(v, 10)),
    **{each.__name__: each for each in (in_attribute, in_class, in_global, in_module, in_array)},
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_constant_of_the_trace_is_seen(place):
    first, again, other = (program(HIDING_PLACES[place], value) for value in (0.1, 0.1, 0.3))
    assert first is not None
    assert first == again != other


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.BatchNormalization(),
        lambda: keras.Sequential(
            [layers.Reshape((2, 2)), layers.Conv1D(2, 1), layers.Dropout(0.1)]
        ),
        lambda: keras.Sequential([layers.Reshape((2, 2)), layers.Bidirectional(layers.LSTM(2))]),
        lambda: lambda x: layers.MultiHeadAttention(1, 2)(x[:, None], x[:, None]),
    ],
)
def test_rates_and_seeds_are_not(layer):
    def build(rate, seed):
        return model_with(layer(), rate=rate, seed=seed, metrics=["accuracy", keras.metrics.AUC()])

    assert program(build, 0.1, 0) == program(build, 0.2, 1) is not None


def test_what_it_cannot_see_into_is_never_shared():
    stream = np.random.default_rng(0)
    assert program(lambda: model_with(loss=lambda y, out: out * stream.uniform())) is None
    assert program(lambda: model_with(loss=lambda y, out: out * np.random.uniform())) is None


def test_the_addresses_that_keras_hub_keeps_do_not_make_results_stale():
    def stable(address):
        hooks.restart_names()
        exported = type("Exported", (layers.Identity,), {"_api_export_symbol_id": address})
        exported.__module__ = "add_on"
        model = model_with(exported())
        model._functional_layer_ids = {address}
        return Fingerprint(model).stable

    assert stable(1) == stable(2)
