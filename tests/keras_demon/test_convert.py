import keras
import numpy as np
import pytest

import keras_demon
from tests.keras_demon.support import assert_close, finish, run, start_python, variables

pytestmark = pytest.mark.every_backend
stock = keras.optimizers


def steady_step(optimizer, gradient):
    """How far one step moves two weights of 1, once the momentum has built up."""
    weights = variables([np.float32(1), np.float32(1)])
    for _ in range(150):
        for weight in weights:
            weight.assign(1)
        (after,) = run(optimizer, weights, [[np.float32(gradient)] * 2])
    return [1 - x for x in after]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: stock.SGD(0.01, 0.9, nesterov=True, weight_decay=2.0), {}),
        (lambda: stock.SGD(0.01, 0.9, weight_decay=2.0), {"momentum": 0.8}),
        (lambda: stock.SGD(0.1, clipvalue=0.5), {}),
        (lambda: stock.Adam(0.1, beta_1=0.8, amsgrad=True), {}),
        (lambda: stock.AdamW(0.1, weight_decay=0.5), {}),
        (lambda: stock.AdamW(stock.schedules.ExponentialDecay(0.1, 100, 0.5), 0.5), {}),
    ],
)
def test_the_twin_starts_with_the_originals_steps_and_weight_decay(make, arguments):
    original = make()
    original.exclude_from_weight_decay(var_names=["w1"])
    twin = keras_demon.from_keras(original, total_steps=1000, delay=0.5, **arguments)
    twin = stock.deserialize(stock.serialize(twin))
    assert isinstance(twin, keras_demon.DemonSGD | keras_demon.DemonAdam)
    assert_close(steady_step(twin, 2), steady_step(original, 2))


def test_a_loss_scaler_is_kept_and_other_optimizers_are_refused():
    twin = keras_demon.from_keras(stock.LossScaleOptimizer(stock.Adam(), initial_scale=64))
    assert (type(twin.inner_optimizer), twin.initial_scale) == (keras_demon.DemonAdam, 64)
    with pytest.raises(ValueError, match=r"Received: optimizer=.*Lion"):
        keras_demon.from_keras(stock.Lion())


@pytest.mark.backend("jax")
def test_the_package_works_without_tensorflow_and_torch():
    program = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(self, name, *rest):\n"
        "        if name in ('tensorflow', 'torch'): raise ModuleNotFoundError(name)\n"
        "sys.meta_path.insert(0, Absent())\n"
        "import keras, keras_demon\n"
        "weight = keras.Variable(1.0)\n"
        "keras_demon.DemonSGD(0.25, total_steps=2).apply([1.0], [weight])\n"
        "print('weight', weight.numpy())"
    )
    assert "weight 0.75" in finish(start_python("-c", program))


@pytest.mark.backend("tensorflow")
def test_a_missing_keras_hook_is_a_clear_error(monkeypatch):
    (owner,) = [cls for cls in stock.Optimizer.mro() if "_use_weight_decay" in vars(cls)]
    monkeypatch.delattr(owner, "_use_weight_decay")
    with pytest.raises(RuntimeError, match=r"does not support Keras .*_use_weight_decay"):
        keras_demon.SGD().build(variables([np.float32(1)]))
