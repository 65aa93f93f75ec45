"""On torch a rule is recorded once and replayed in place. Calling it afresh is the oracle."""

import keras
import pytest
from keras import ops

import keras_demon
from tests import gpu_probes
from tests.keras_demon.support import (
    SHAPES,
    arrays,
    assert_close,
    every_name,
    gradient_batches,
    run,
    variables,
)

pytestmark = pytest.mark.backend("torch")
OUTSIDE = keras.Variable(0.0, trainable=False)

RULES = {
    "swaps its slots": lambda w, g, a, b, h: (w - h.learning_rate * a, b + g, a),
    "keeps the gradient and the old weight": lambda w, g, a, b, h: (w - g * a + b * 0.1, g, w),
    "builds the weight in a slot's memory": lambda w, g, a, b, h: (a * 0.5 + w, b * g, g * g),
    "gives one result twice": lambda w, g, a, b, h: (w - a / 9, c := b / 2 + g, c),
    "has scalars on the left": lambda w, g, a, b, h: (w - h.step / (1 + a * a), 1 - g, h.step - b),
    "branches on a value": lambda w, g, a, b, h: (w - g if h.step < 3 else w + g, a, b),
    "reads a variable": lambda w, g, a, b, h: (w - (OUTSIDE.value * 2) * g, a, b),
    "makes an array": lambda w, g, a, b, h: (w - g, a + ops.ones(w.shape), ops.zeros_like(b)),
    "scales and adds": lambda w, g, a, b, h: (
        h.step * g + w,
        a - (g * b) * 0.5,
        g * 2 + g * h.step,
    ),
    "uses a product twice": lambda w, g, a, b, h: (w - (c := h.step * g), a + c, 0.5 * a + b),
    "uses rare scalar operations": lambda w, g, a, b, h: (
        w - ops.tanh(h.step) * g,
        a + ops.tanh(h.step),
        ops.minimum(b - ops.tanh(h.step), ops.tanh(h.step)),
    ),
    "uses other operations": lambda w, g, a, b, h: (w - ops.sign(a), ops.tanh(g), b),
}


@pytest.mark.parametrize("case", RULES)
def test_unusual_rules(case):
    class Unusual(keras_demon.Optimizer):
        elementwise = True

        def slots(self):
            return {"a": 0.5, "b": 0.25}

        def rule(self, w, g, slots, h):
            w, a, b = RULES[case](w, g, slots["a"], slots["b"], h)
            return w, {"a": a, "b": b}

    def train(jit_compile):
        shapes = [(3, 2), (5,)]
        optimizer, weights = Unusual(0.1, jit_compile=jit_compile), variables(arrays(0, shapes))
        OUTSIDE.assign(0.0)
        for values in run(optimizer, weights, gradient_batches(4, shapes)):
            OUTSIDE.assign_add(0.1)
            yield values, optimizer.slots_of(weights[0])

    assert_close(train("auto"), train(False), 1e-6)


@every_name
def test_every_rule_is_replayed_and_leaves_the_gradients_alone(name, monkeypatch):
    shapes = SHAPES[-2:]
    optimizer, weights = keras_demon.get(name, total_steps=9), variables(arrays(0, shapes))
    gradients = [ops.convert_to_tensor(x) for x in arrays(1, shapes)]
    optimizer.apply(gradients, weights)
    if not optimizer.skips_idle_rows:
        monkeypatch.setattr(optimizer, "rule", None)
    monkeypatch.setattr(optimizer.hyperparameters, "evaluate", None)
    optimizer.apply(gradients, weights)
    assert_close(map(ops.convert_to_numpy, gradients), arrays(1, shapes), 0)


@pytest.mark.parametrize("name", keras_demon.schedules.names())
def test_every_schedule_is_worked_out_on_the_host_as_torch_would(name):
    options = {"every": 0.3, "factor": 0.5} if name == "fixed-decay" else {}
    rate = keras_demon.schedules.get(name, 0.9, **options)
    optimizer, weight, moves = keras_demon.SGD(rate, total_steps=20), keras.Variable(0.0), []
    gradient = ops.ones(())
    for _ in range(20):
        with gpu_probes.torch_operations() as names:
            optimizer.apply([gradient], [weight])
        moves.append(-weight.numpy())
        weight.assign(0.0)
    assert len(names) == 2, names  # The weight and the count.
    assert_close(moves, optimizer.preview()["learning_rate"], 1e-6)


def test_the_hosts_copy_notices_every_way_of_setting_a_value():
    optimizer, weight = keras_demon.SGD(1.0), keras.Variable(0.0)
    state = []
    for change in (
        lambda: None,
        lambda: optimizer.learning_rate.assign(10.0),
        lambda: setattr(optimizer, "learning_rate", 100),
        lambda: optimizer.set_weights(state),
    ):
        change()
        optimizer.apply([ops.ones(())], [weight])
        state[:] = state or [variable.numpy() for variable in optimizer.variables]
    assert (weight.numpy(), optimizer.iterations.numpy()) == (-112, 2)
