"""Inputs and drivers that the optimizer tests share."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_demon

ROOT = Path(__file__).parents[2]
BACKEND = keras.config.backend()
# Enough small tensors to be packed, also with one left out, and a large one that is not.
SHAPES = [(6, 3), (3,), (), (2, 2, 2), (1,), (5,), (4, 1), (2,), (3, 3), (7,), (70, 60)]

# No optimizer is made here: a worker must create its strategy before any variable.
_NAME_OF_CLASS = {keras_demon.registry.class_of(name): name for name in keras_demon.names()}
# Every name that can be looked up, and one name for each class.
every_name = pytest.mark.parametrize("name", keras_demon.names())
CLASS_NAMES = list(_NAME_OF_CLASS.values())
each_class = pytest.mark.parametrize("name", CLASS_NAMES)
# For tests of what all optimizers share. Where each case costs a compilation, the default run has
# a plain rule, one with a schedule and one with statistics, and `-m slow` has the others.
QUICK_NAMES = CLASS_NAMES if BACKEND == "torch" else ["sgdm", "demon-adam", "yellowfin"]
every_class = pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in QUICK_NAMES else pytest.mark.slow) for x in CLASS_NAMES],
)


def arrays(seed, shapes=SHAPES, dtype="float32"):
    generator = np.random.default_rng(seed)
    return [np.array(generator.normal(0.2, 1, shape), dtype) for shape in shapes]


def gradient_batches(count, shapes=SHAPES, dtype="float32"):
    return [arrays(100 + step, shapes, dtype) for step in range(count)]


def variables(values, dtype=None):
    return [
        keras.Variable(x, dtype=dtype or str(x.dtype), name=f"w{i}") for i, x in enumerate(values)
    ]


def tensors(values):
    return [None if x is None else keras.ops.convert_to_tensor(x, str(x.dtype)) for x in values]


def numbers(weights):
    return [np.array(weight.numpy(), "float64") for weight in weights]


def run(optimizer, weights, batches, apply=None):
    """The weights after each batch of gradients."""
    for batch in batches:
        apply(tensors(batch)) if apply else optimizer.apply(tensors(batch), weights)
        yield numbers(weights)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares lists of arrays, or whole trajectories, and never accepts NaN."""
    actual, expected = keras.tree.flatten(list(actual)), keras.tree.flatten(list(expected))
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def small_model(seed=0, constraint=None):
    """An embedding, whose gradient is sparse, under enough small layers to be packed."""
    dense = [keras.layers.Dense(3, "tanh", name=f"dense{i}") for i in range(3)]
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            keras.layers.Embedding(1400, 3, name="embedding"),
            keras.layers.Flatten(),
            *dense,
            keras.layers.Dense(1, name="head", kernel_constraint=constraint),
        ]
    )
    model.set_weights([x / 2 for x in arrays(seed, [tuple(w.shape) for w in model.weights])])
    return model


def examples(count=32):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 6, (count, 2), "int32")  # Few rows, so that they recur in a batch.
    return x, np.sin(x.sum(axis=1, keepdims=True), dtype="float32")


def fit(model, epochs=2, batch_size=8, **arguments):
    return model.fit(*examples(), batch_size, epochs, verbose=0, shuffle=False, **arguments)


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_cluster(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return [start_python(*arguments, TF_CONFIG=json.dumps(config)) for config in configs]


def finish(*processes):
    """The output of processes that must all succeed."""
    try:
        output = "".join(process.communicate(timeout=900)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), output[-4000:]
    return output


def as_sparse(rows, slices, shape):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tf.constant(slices), tf.constant(rows), tf.constant(shape))
    if BACKEND == "jax":
        from jax.experimental import sparse

        return sparse.BCOO((slices, rows[:, None]), shape=shape)
    import torch

    return torch.sparse_coo_tensor(rows[None], slices, shape, check_invariants=True)
