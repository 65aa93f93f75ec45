"""Configuration, changes between steps, and bad input, for every optimizer."""

import json
import pickle

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import schedules
from tests.keras_demon import reference
from tests.keras_demon.support import (
    arrays,
    assert_close,
    each_class,
    every_class,
    every_name,
    gradient_batches,
    numbers,
    run,
    tensors,
    variables,
)

pytestmark = pytest.mark.every_backend


@every_name
def test_config_round_trip(name):
    rate = schedules.warmup(0.1, then=schedules.Cosine(0.1))
    arguments = {"total_steps": 7, "weight_decay": 0.3, "clipnorm": 2, "jit_compile": False}
    original = keras_demon.get(name, learning_rate=rate, name="mine", **arguments)
    text = json.dumps(keras.optimizers.serialize(original))
    copy = keras.optimizers.deserialize(json.loads(text))
    assert type(copy) is type(original)
    assert copy.get_config() == original.get_config()
    assert copy.get_config().items() >= arguments.items()
    assert copy.get_config().keys() <= copy.argument_names()
    assert copy.signature() == original.signature()
    assert_close(copy.preview().values(), original.preview().values(), tolerance=0)


@every_class
def test_pickle_keeps_the_run(name):
    arguments, batches = {"learning_rate": 0.01, "total_steps": 4}, gradient_batches(4)
    weights, optimizer = variables(arrays(0)), keras_demon.get(name, **arguments)
    list(run(optimizer, weights, batches[:2]))
    *_, ours = run(pickle.loads(pickle.dumps(optimizer)), weights, batches[2:])
    *_, expected = reference.trajectory(name, arrays(0), batches, **arguments)
    assert_close(ours, expected)


@each_class
@pytest.mark.parametrize("rate", [1, np.float32(0.5), np.int64(1), np.array(0.25)])
def test_any_kind_of_number_is_a_learning_rate(name, rate):
    assert float(keras_demon.get(name, learning_rate=rate).learning_rate.numpy()) == rate


@each_class
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("learning_rate", -0.1),
        ("learning_rate", float("nan")),
        ("learning_rate", "0.1"),
        ("total_steps", 0),
        ("total_steps", 2.5),
        ("total_steps", float("nan")),
        ("weight_decay", float("inf")),
        ("clipnorm", -1),
        ("jit_compile", "yes"),
        ("gradient_accumulation_steps", 1),
        ("ema_momentum", 1.5),
        ("learning_rat", 0.125),
    ],
)
def test_bad_arguments_are_quoted(name, argument, value):
    with pytest.raises(ValueError, match=f"{argument}='?{value}"):
        keras_demon.get(name, **{argument: value})


@each_class
@pytest.mark.parametrize("value", [1, -1, 1.5, float("nan"), 0.999999999])
def test_bad_momentum_is_quoted(name, value):
    key = keras_demon.get(name).momentum_name or "epsilon"
    if key == "epsilon":
        value = -abs(value)
    with pytest.raises(ValueError, match=rf"{key}\)?=(-?1|nan|-0.9)"):
        keras_demon.get(name, **{key: [value] if key == "betas" else value})


@each_class
def test_without_a_horizon_the_first_step_shows_the_fix(name):
    weights = variables(arrays(0))
    optimizer = keras_demon.get(name, learning_rate=schedules.Linear(0.1))
    with pytest.raises(ValueError, match=r"FitHorizon\(\).*total_steps="):
        optimizer.apply(tensors(arrays(1)), weights)
    assert_close(numbers(weights), arrays(0), tolerance=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, w: ([g[0].T, *g[1:]], w), r"w0 has shape \(6, 3\), but .* \(3, 6\)"),
        (lambda g, w: (g[1:], w), "10 gradients for 11 weights"),
        (lambda g, w: (g[:1] * 2, w[:1] * 2), "1 distinct"),
        (lambda g, w: ([None] * 11, w), "No gradients"),
        (lambda g, w: (g, variables(arrays(0))), "Unknown variable"),
    ],
)
def test_bad_gradients_change_nothing(change, message):
    weights, optimizer = variables(arrays(0)), keras_demon.DemonSGD(total_steps=3)
    optimizer.build(weights)
    with pytest.raises(ValueError, match=message):
        optimizer.apply(*change(arrays(1), weights))
    assert_close(numbers(weights), arrays(0), tolerance=0)
    assert optimizer.clock.step == 0


def test_exclusions_from_weight_decay_are_refused_once_they_could_not_take_effect():
    optimizer, weights = keras_demon.AdamW(), variables(arrays(0))
    optimizer.build(weights)
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.exclude_from_weight_decay(var_names=["w1"])
