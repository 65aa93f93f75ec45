"""On TensorFlow a sparse gradient stays sparse, and still gives the dense gradient's result."""

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.update.step import Step
from tests.keras_demon import reference
from tests.keras_demon.support import BACKEND, arrays, assert_close, numbers, variables

if BACKEND == "tensorflow":
    import tensorflow as tf

SHAPES = [(1100, 4), (3,), (600, 2, 2)]
COUNTS = [5, 0, 70, 300]  # Slices in each step: few, none, across a padded length, and many.


def batches(dtype="float32"):
    """Pairs of sparse gradients, in which rows recur, and the same as dense ones."""
    generator = np.random.default_rng(0)
    for step, count in enumerate(COUNTS):
        dense = arrays(step + 1, SHAPES, dtype)
        sparse = list(map(tf.constant, dense))
        for i in (0, 2):
            rows = generator.integers(0, count // 2 + 2, count) * 3
            slices = dense[i][:count].copy()
            dense[i] = np.zeros(SHAPES[i])
            np.add.at(dense[i], rows, slices)
            sparse[i] = tf.IndexedSlices(*map(tf.constant, (slices, rows, SHAPES[i])))
        yield sparse, dense


def train(optimizer, mode, dtype="float32"):
    weights = variables(arrays(0, SHAPES, dtype))

    def step(gradients):
        optimizer.apply(gradients, weights)

    if mode != "eager":
        step = tf.function(step, jit_compile=mode == "xla", reduce_retracing=True)
    for sparse, _ in batches(dtype):
        step(sparse)
        yield numbers(weights)


def expected(name, dtype="float32", **arguments):
    dense = [dense for _, dense in batches(dtype)]
    return reference.trajectory(name, arrays(0, SHAPES, dtype), dense, **arguments)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "demon-adam"])  # One for each way of updating.
@pytest.mark.parametrize(
    ("mode", "arguments"),
    [
        ("eager", {"loss_scale_factor": 2.0}),
        pytest.param("graph", {"weight_decay": 0.5, "clipvalue": 0.5}, marks=pytest.mark.long),
        pytest.param("graph", {"clipnorm": 2.0}, marks=pytest.mark.long),
        ("xla", {"global_clipnorm": 5.0, "loss_scale_factor": 2.0}),
    ],
)
def test_sparse_steps_match_the_reference(name, mode, arguments):
    arguments = {"learning_rate": 0.01, "total_steps": 4, **arguments}
    assert_close(train(keras_demon.get(name, **arguments), mode), expected(name, **arguments))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "sgdm"])
def test_half_precision_rows(name):
    ours = train(keras_demon.get(name, learning_rate=0.1), "eager", "float16")
    assert_close(ours, expected(name, "float16", learning_rate=0.1), 4e-3)


def test_a_subclass_with_its_own_rule_moves_every_row():
    class Shrinking(keras_demon.SGD):
        def rule(self, w, g, slots, h):
            return 0.9 * w - h.learning_rate * g, {}

    assert_close(train(Shrinking(0.1), "eager"), expected("sgd", learning_rate=0.1, weight_decay=1))


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_rows_without_a_gradient_are_not_worked_out(name):
    """An infinite rate would make NaN of every row that the rule saw."""
    weight, optimizer = keras.Variable(np.ones((1100, 4), "float32")), keras_demon.get(name)
    optimizer.learning_rate.assign(np.inf)
    slices = tf.IndexedSlices(tf.ones((2, 4)), tf.constant([7, 7]), tf.constant([1100, 4]))
    optimizer.apply([slices], [weight])
    assert np.flatnonzero((weight.numpy() != 1).any(axis=1)).tolist() == [7]


def test_an_eager_loop_does_not_trace_for_each_number_of_slices(monkeypatch):
    traces, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments: traces.append(call(*arguments)))
    weight, optimizer = keras.Variable(np.zeros((1100, 4), "float32")), keras_demon.SGD(1.0)
    for count in range(1, 12):
        slices = tf.IndexedSlices(tf.ones((count, 4)), tf.range(count), tf.constant([1100, 4]))
        optimizer.apply([slices], [weight])
    np.testing.assert_equal(weight.numpy()[:12, 0], np.arange(-11, 1))
    assert len(traces) == 2
