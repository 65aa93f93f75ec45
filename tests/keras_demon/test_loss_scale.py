"""Round one of ours, Keras's wrapper selects where it branched. Its own logic is the oracle."""

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.saving import read_state
from tests.keras_demon.support import (
    BACKEND,
    arrays,
    as_sparse,
    assert_close,
    gradient_batches,
    numbers,
    tensors,
    variables,
)

pytestmark = pytest.mark.every_backend
SHAPES = [*[(2,)] * 8, (70, 60)]


def step(optimizer, gradients, weights):
    if BACKEND != "jax":
        return optimizer.apply(gradients, weights)
    groups = weights, optimizer.variables  # Keras's own has no working `apply` there.
    values, state = ([variable.value for variable in group] for group in groups)
    for group, new in zip(groups, optimizer.stateless_apply(state, gradients, values), strict=True):
        for variable, value in zip(group, new, strict=True):
            variable.assign(value)


@pytest.mark.parametrize(
    ("large_from", "arguments"),
    [(2**20, {"use_ema": True}), (4000, {}), (2**20, {"gradient_accumulation_steps": 2})],
)
def test_skips_and_the_scale_follow_kerass(large_from, arguments, monkeypatch):
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", large_from)
    batches = gradient_batches(7, SHAPES)
    batches[1][0][0], batches[5][8][3, 3] = np.inf, np.nan

    def train(kind):
        optimizer = keras.optimizers.LossScaleOptimizer(kind(0.1, 0.9, **arguments), 8.0, 2)
        optimizer.build(weights := variables(arrays(0, SHAPES)))
        for batch in batches:
            step(optimizer, tensors(batch), weights)
            counts = optimizer.dynamic_scale, optimizer.step_counter, optimizer.iterations
            yield numbers(weights), list(map(keras.ops.convert_to_numpy, counts))
        optimizer.finalize_variable_values(weights)
        yield numbers(weights)

    assert_close(train(keras_demon.SGD), train(keras.optimizers.SGD))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "demon-adam"])
def test_a_sparse_overflow_changes_nothing(name):
    inner = keras_demon.get(name, total_steps=9)
    optimizer, weights = (
        keras.optimizers.LossScaleOptimizer(inner),
        variables(arrays(0, [(1100, 4)])),
    )
    weights[0].constraint = lambda w: w / 2
    optimizer.build(weights)
    before = read_state(inner)
    optimizer.apply([as_sparse(np.array([3]), np.full((1, 4), np.inf, "float32"), (1100, 4))])
    assert_close([numbers(weights), read_state(inner)], [arrays(0, [(1100, 4)]), before], 0)
    assert optimizer.dynamic_scale.numpy() == 2**14
