import json
import math

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_demon
from keras_demon import schedules
from keras_demon.schedules import Cosine, Cyclical, Delay, Demon, Join, Linear, Repeat, Theorem1
from tests.keras_demon.reference import demon
from tests.keras_demon.support import assert_close, run, variables

T = 200
quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)

# Worked out by hand for a run of 200 steps: ends, both sides of each breakpoint, and beyond.
NAMED = {
    "demon": (0.9, {"delay": 0.75}, {0: 0.9, 150: 0.9, 175: 9 / 11, 200: 0}),
    "linear": (0.9, {"delay": 0.75}, {0: 0.9, 150: 0.9, 151: 0.882, 200: 0}),
    "cosine": (1, {"final": 0.2}, {0: 1, 50: 0.6 + 0.4 * math.sqrt(0.5), 100: 0.6, 200: 0.2}),
    "rex": (3, {}, {0: 3, 100: 2, 200: 0}),
    "exponential": (1, {"factor": math.exp(-5)}, {0: 1, 40: 1 / math.e, 200: math.exp(-5)}),
    "step": (1, {"at": [0.1, 0.33]}, {0: 1, 19: 1, 20: 0.1, 65: 0.1, 66: 0.01, 200: 0.01}),
    "smooth": (1, {"factor": 1e-5}, {0: 1, 19: 1, 20: 10**-0.5, 59: 0.1, 199: 10**-4.5, 200: 1e-5}),
    "fixed-decay": (1, {"every": 0.4, "factor": 0.5}, {0: 1, 79: 1, 80: 0.5, 160: 0.25, 200: 0.25}),
    "onecycle": (1, {}, {0: 0.1, 99: 0.991, 100: 1, 101: 0.991, 200: 0.1}),
    "onecycle-momentum": (0.97, {"low": 0.8}, {0: 0.97, 100: 0.8, 150: 0.885, 200: 0.97}),
    "elr": (0.1, {"delay": 0.5}, {0: 1, 100: 1, 150: 0.55, 200: 0.1}),
    "warmup": (1, {}, {0: 0, 9: 0.9, 10: 1, 200: 1}),
    "warmup-stable-decay": (1, {}, {0: 0, 10: 1, 160: 1, 161: 0.975, 200: 0}),
    "cycle-1": (0.9, {}, {0: 0, 50: 0.45, 100: 0.9, 200: 0}),
    "cycle-2": (0.9, {}, {0: 0, 50: 0.9, 99: 0.018, 100: 0, 150: 0.9, 200: 0}),
    "restart-2": (0.9, {}, {0: 0.9, 50: 9 / 11, 99: 9 / 109, 100: 0.9, 200: 0}),
    "restart-4": (0.9, {}, {0: 0.9, 49: 9 / 59, 50: 0.9, 100: 0.9, 150: 0.9, 175: 9 / 11, 200: 0}),
    "step-50-75": (0.9, {}, {0: 0.9, 99: 0.9, 100: 0.7, 149: 0.7, 150: 0.3, 200: 0.3}),
    "step-75-90": (0.9, {}, {0: 0.9, 149: 0.9, 150: 0.4, 179: 0.4, 180: 0.1, 200: 0.1}),
    "step-85-95": (0.9, {}, {0: 0.9, 169: 0.9, 170: 0.3, 189: 0.3, 190: 0.1, 200: 0.1}),
}
CASES = {
    name: (schedules.get(name, value, **options), points | {211: points[T], 10**6: points[T]})
    for name, (value, options, points) in NAMED.items()
} | {
    "delay": (Delay(Repeat(Linear(1), 2), 0.5), {0: 1, 100: 1, 125: 0.5, 150: 1, 200: 0, 900: 0}),
    "theorem-1": (Theorem1(), {0: 2 / 3, 1: 3 / 8, 9: 11 / 120, 999: 1001 / 1002000}),
    "cyclical": (Cyclical(1, 3, 10, 0.5), {0: 1, 5: 2, 10: 3, 20: 1, 30: 2, 210: 1 + 2**-9}),
    "over": (Cosine(1).over(10), {0: 1, 5: 0.5, 10: 0, 900: 0}),
}
every_schedule = pytest.mark.parametrize(("schedule", "points"), CASES.values(), ids=CASES)


def test_every_name_is_tested():
    assert {*NAMED, "constant"} == set(schedules.names())
    assert schedules.get("constant", 2) == 2


@pytest.mark.every_backend
@every_schedule
def test_values_before_and_after_saving(schedule, points):
    text = json.dumps(keras.saving.serialize_keras_object(schedule))
    loaded = keras.saving.deserialize_keras_object(json.loads(text))
    assert loaded == schedule
    values = [float(loaded(step, T)) for step in points]
    assert values == pytest.approx(list(points.values()), rel=1e-5, abs=2e-6)
    assert (
        min(schedule.levels()) - 1e-6 <= min(values) <= max(values) <= max(schedule.levels()) + 1e-6
    )


@pytest.mark.every_backend
@every_schedule
def test_as_the_rate_of_a_stock_optimizer_and_of_ours(schedule, points):
    """With a gradient of -1, plain SGD moves a weight from 0 to the learning rate."""
    for optimizer in (
        keras.optimizers.SGD(schedule.over(T)),
        keras_demon.SGD(schedule, total_steps=T),
    ):
        (weight,), moves = variables([np.float32(0)]), []
        for step in points:
            optimizer.iterations.assign(step)
            weight.assign(0)
            moves += run(optimizer, [weight], [[np.float32(-1)]])
        assert_close(moves, points.values())


@quick
@given(st.floats(-0.9, 0.999), st.floats(-0.9, 0.99), st.floats(0, 0.95), st.integers(1, 300))
def test_demon_is_the_papers_formula_and_never_leaves_its_ends(initial, final, delay, total):
    values = Demon(initial, final, delay)(np.arange(2 * total), total).numpy()
    assert_close(values, [demon(initial, final, delay, t / total) for t in range(2 * total)], 1e-4)
    assert min(initial, final) - 1e-6 <= values.min() <= values.max() <= max(initial, final) + 1e-6


@quick
@given(st.integers(1, 99), st.integers(1, 20000))
def test_a_breakpoint_falls_on_its_exact_step(percent, hundreds):
    step = percent * hundreds
    values = Join([1, 2], [percent / 100])(np.array([step - 1, step]), 100 * hundreds)
    assert values.numpy().tolist() == [1, 2]


@quick
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40))
def test_fixed_decay_and_stairs_change_at_the_ends_of_epochs(epochs, every, steps):
    epoch = np.arange(epochs * steps) // steps
    fixed = schedules.fixed_decay(1, every / epochs, 0.9).values(epochs * steps)
    np.testing.assert_allclose(fixed, 0.9 ** (epoch // every), rtol=1e-4)
    smooth = schedules.smooth_decay(1, 0.01, epochs).values(epochs * steps)
    np.testing.assert_allclose(smooth, 0.01 ** (epoch / epochs), rtol=1e-4)


def test_plot_draws_the_values():
    from matplotlib.figure import Figure

    (line,) = Demon(0.9).plot(50, Figure().subplots()).lines
    assert_close(line.get_ydata(), [demon(0.9, 0, 0, step / 50) for step in range(50)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Demon(1), "initial=1"),
        (lambda: Demon(0.9, delay=1), "delay=1"),
        (lambda: Demon(0.9, final=math.nan), "final=nan"),
        (lambda: keras_demon.DemonSGD(delay=-0.1), "delay=-0.1"),
        (lambda: keras_demon.DemonAdam(final_beta_1=-1), "final_beta_1=-1"),
        (lambda: keras_demon.DemonAdam(delya=0.5), "delya=0.5. Did you mean 'delay'"),
        (lambda: keras_demon.SGD(momentum=Linear(0.9, 1.2)), "momentum=1.2"),
        (lambda: Join([1, 2, 3], [0.5, 0.2]), r"boundaries=\(0.5, 0.2\)"),
        (lambda: schedules.get("cosin", 1), "Did you mean 'cosine'"),
        (lambda: schedules.get("demon", 0.9, dely=0.5), "Did you mean 'delay'"),
        (lambda: schedules.get("fixed-decay", 1, factor=0.5), "needs the option `every`"),
        (lambda: keras_demon.get("demon-adma"), "Did you mean 'demon-adam'"),
        (lambda: keras_demon.get("rmsprop", preset="dynet"), "Unknown rmsprop preset 'dynet'"),
        (lambda: keras.optimizers.SGD(Cosine(0.1)).learning_rate, r"over\(total_steps\)"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_look_up_forgives_case_and_punctuation():
    assert type(keras_demon.get("DemonAdam")) is type(keras_demon.get("demon_adam"))
