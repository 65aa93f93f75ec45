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
@pytest.mark.long("tensorflow")
def test_the_twin_starts_with_the_originals_steps_and_weight_decay(make, arguments):
    original = make()
    original.exclude_from_weight_decay(var_names=["w1"])
    twin = keras_demon.from_keras(original, total_steps=1000, delay=0.5, **arguments)
    twin = stock.deserialize(stock.serialize(twin))
    assert isinstance(twin, keras_demon.DemonSGD | keras_demon.DemonAdam)
    assert_close(steady_step(twin, 2), steady_step(original, 2))


RATE_CALLBACKS = {
    "absolute": lambda: keras.callbacks.LearningRateScheduler(
        lambda epoch: [3e-4, 2e-3, 1e-5][epoch]
    ),
    "relative": lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    "with a floor": lambda: keras.callbacks.ReduceLROnPlateau(
        "loss", 0.1, 1, min_delta=9, min_lr=4e-4
    ),
}


@pytest.mark.parametrize("case", RATE_CALLBACKS)
def test_a_scripts_own_callback_sets_the_twin_as_it_set_the_original(case):
    def rates(optimizer, read):
        model, seen = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), []
        model.compile(optimizer, "mse")
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(read(optimizer)))
        model.fit(
            np.ones((1, 1)),
            np.ones(1),
            epochs=3,
            verbose=0,
            callbacks=[RATE_CALLBACKS[case](), watch],
        )
        return np.array(seen)

    twin = stock.deserialize(stock.serialize(keras_demon.from_keras(stock.Adam(), total_steps=3)))
    ours = rates(twin, lambda x: x.current_values()["learning_rate"])
    np.testing.assert_allclose(
        ours, rates(stock.Adam(), lambda x: x.learning_rate.numpy()) / 10, 1e-6
    )


def test_the_rate_of_a_twin_is_assigned_on_the_originals_scale():
    twin = keras_demon.from_keras(stock.Adam(1e-3), total_steps=3)
    count, rate = len(twin.variables), twin.learning_rate
    rate.assign(0.5)
    rate.assign_add(0.25)
    twin.learning_rate = rate
    assert (float(twin.learning_rate), twin.current_values()["learning_rate"]) == pytest.approx(
        (0.75, 0.075)
    )
    assert len(twin.variables) == count
    twin.learning_rate = stock.schedules.ExponentialDecay(0.2, 9, 0.5)
    assert twin.current_values()["learning_rate"] == pytest.approx(0.02)


class Noam(stock.schedules.LearningRateSchedule):
    def __call__(self, step):
        step = keras.ops.cast(step, "float32") + 1
        return keras.ops.minimum(step**-0.5, step * 37**-1.5)


@pytest.mark.parametrize(
    ("schedule", "peak"),
    [
        (stock.schedules.CosineDecay(0.0, 500, warmup_target=0.3, warmup_steps=23), 23),
        (stock.schedules.PiecewiseConstantDecay([4, 30, 40], [0.1, 0.2, 0.01, 0.5]), 5),
        (stock.schedules.CosineDecayRestarts(0.3, 7), 0),
        (Noam(), 36),
    ],
)
@pytest.mark.slow_on("jax")
def test_the_warm_up_is_kept_and_the_decay_dropped(schedule, peak):
    twin = keras_demon.from_keras(stock.Adam(schedule), keep_decay=False)
    if not isinstance(schedule, Noam):
        twin = stock.deserialize(stock.serialize(twin))
    expected = [float(schedule(min(step, peak))) / 10 for step in range(45)]
    assert_close(twin.preview(45)["learning_rate"], expected, 1e-7)


def test_any_demon_rule_can_be_the_twin():
    class DemonOther(keras_demon.DemonAdam):
        pass

    tuned = stock.AdamW(stock.schedules.PolynomialDecay(1e-3, 4, 0.0), 0.5, clipnorm=2)
    alike = keras_demon.from_keras(tuned, to=DemonOther)
    crossed = keras_demon.from_keras(tuned, to="demon-sgd", learning_rate=0.1)
    assert (type(alike), alike.weight_decay, alike.clipnorm) == (DemonOther, 5, 2)
    assert (type(crossed), crossed.weight_decay, crossed.clipnorm) == (
        keras_demon.DemonSGD,
        0.005,
        2,
    )
    assert_close(crossed.preview(4)["learning_rate"], [0.1, 0.075, 0.05, 0.025])
    with pytest.raises(ValueError, match="Give `from_keras` a `learning_rate`"):
        keras_demon.from_keras(tuned, to="demon-sgd")
    with pytest.raises(ValueError, match=r"demon-adam, .*Received: to='adam'"):
        keras_demon.from_keras(tuned, to="adam")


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
