"""`read_state` and `write_state`, for ours, for wrappers and for stock optimizers."""

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.saving import read_state, write_state
from tests.keras_demon.support import (
    BACKEND,
    arrays,
    assert_close,
    gradient_batches,
    run,
    variables,
)

pytestmark = pytest.mark.every_backend
stock = keras.optimizers


def ours(rate):
    return keras_demon.DemonAdam(rate, total_steps=6, use_ema=True, gradient_accumulation_steps=2)


KINDS = {
    "ours": ours,
    "in the stock loss scaler": lambda rate: stock.LossScaleOptimizer(ours(rate), 4.0, 2),
    "in our loss scaler": lambda rate: keras_demon.LossScaleOptimizer(ours(rate), 4.0, 2),
    "stock": stock.Adam,
    "in a MultiOptimizer": lambda rate: stock.MultiOptimizer(
        stock.OptimizerMap(ours(rate), {"w1": stock.Adam(rate)})
    ),
}
if BACKEND != "jax":  # There Keras's wrapper leaks a tracer outside `fit`.
    KINDS["stock in a loss scaler"] = lambda rate: stock.LossScaleOptimizer(
        stock.Adam(rate), 4.0, 2
    )
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def built(optimizer, values):
    weights = variables(values)
    optimizer.build(weights)
    return optimizer, weights


@every_kind
@pytest.mark.slow_on("jax")
@pytest.mark.long("tensorflow")
def test_a_run_goes_on_in_another_optimizer(make, tmp_path):
    batches = gradient_batches(6)
    first, weights = built(make(0.01), arrays(0))
    list(run(first, weights, batches[:3]))
    np.savez(tmp_path / "state.npz", **read_state(first))
    second, copies = built(make(0.5), [weight.numpy().copy() for weight in weights])
    write_state(second, np.load(tmp_path / "state.npz"))
    assert_close(run(second, copies, batches[3:]), run(first, weights, batches[3:]), tolerance=0)


@every_kind
def test_without_hyperparameters_the_rate_stays(make):
    first, weights = built(make(0.01), arrays(0))
    list(run(first, weights, gradient_batches(2)))
    second, _ = built(make(0.5), arrays(0))
    write_state(second, read_state(first, hyperparameters=False), hyperparameters=False)
    assert {float(x.learning_rate.numpy()) for x in getattr(second, "optimizers", [second])} == {
        0.5
    }
    assert int(keras.ops.convert_to_numpy(second.iterations)) > 0


@every_kind
@pytest.mark.parametrize("fault", ["missing", "extra", "shape"])
def test_a_state_that_does_not_fit_changes_nothing(make, fault):
    optimizer, _ = built(make(0.01), arrays(0))
    before = read_state(optimizer)
    state = {name: array + 1 for name, array in before.items()}
    name = "stray" if fault == "extra" else list(state)[-1]
    state[name] = np.zeros((9, 9))
    if fault == "missing":
        del state[name]
    with pytest.raises(ValueError, match=name):
        write_state(optimizer, state)
    assert_close(read_state(optimizer).values(), before.values(), tolerance=0)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("seed", range(8))
def test_any_packing_reads_the_state_of_any_other(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    shapes = [tuple(generator.integers(0, 5, generator.integers(4))) for _ in range(12)]
    name, batches = generator.choice(keras_demon.names()), gradient_batches(4, shapes)

    def packed_at_random(values):
        monkeypatch.setattr("keras_demon.update.blocks.PACK_UP_TO", generator.integers(20))
        monkeypatch.setattr("keras_demon.update.blocks.PACK_AT_LEAST", generator.integers(2, 6))
        return built(keras_demon.get(name, total_steps=4), values)

    first, weights = packed_at_random(arrays(0, shapes))
    list(run(first, weights, batches[:2]))
    second, copies = packed_at_random([weight.numpy().copy() for weight in weights])
    write_state(second, read_state(first))
    assert_close(run(second, copies, batches[2:]), run(first, weights, batches[2:]), 1e-6)
