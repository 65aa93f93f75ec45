"""The migration table, against the real tensorflow-addons in an environment of its own."""

import os
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import schedules
from tests.keras_demon.support import arrays, assert_close, gradient_batches, run, variables

PYTHON = os.environ.get("ADDONS_PYTHON")
pytestmark = [
    pytest.mark.xdist_group("addons"),
    pytest.mark.skipif(not PYTHON, reason="ADDONS_PYTHON names no Python with tensorflow-addons"),
]
START, BATCHES = arrays(0, [(5,)]), gradient_batches(100, [(5,)])


@pytest.fixture(scope="module")
def addons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("addons")
    np.savez(folder / "inputs.npz", start=START[0], gradients=np.array(BATCHES)[:, 0])
    script = Path(__file__).with_name("addons_oracle.py")
    subprocess.run([PYTHON, "-I", script], cwd=folder, check=True, timeout=900)
    return np.load(folder / "outputs.npz")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("SGDW", {"momentum": 0.9, "nesterov": True}), ("AdamW", {}), ("AdamW", {"amsgrad": True})],
)
def test_scheduled_weight_decay(addons, kind, arguments):
    rate, decay = schedules.step_decay(0.01, at=[0.5]), schedules.Linear(0.01).over(80)
    optimizer = getattr(keras_demon, kind)(
        rate, weight_decay=decay, scale_weight_decay=False, total_steps=100, **arguments
    )
    assert_close(run(optimizer, variables(START), BATCHES), addons[kind + "".join(arguments)])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Triangular", {}),
        ("Triangular2", {"cycle_factor": 0.5}),
        ("Exponential", {"step_factor": 0.98}),
    ],
)
def test_cyclical_rates(addons, kind, arguments):
    assert_close(schedules.Cyclical(0.1, 1.0, 12, **arguments).values(100), addons[kind])


def test_exclusions_from_weight_decay(addons):
    weights = []
    for layer, name in (("norm", "gamma"), ("dense", "kernel"), ("dense", "bias")):
        with keras.name_scope(layer):
            weights.append(keras.Variable(1.0, name=name))
    optimizer = keras_demon.AdamW(
        weight_decay=0.25, scale_weight_decay=False, exclude_from_weight_decay=["norm", "bias:0"]
    )
    assert_close(run(optimizer, weights, [[np.float32(0)] * 3]), addons["excluded"])


class OneStepAhead(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return schedules.warmup(0.01, 0.1, then=schedules.Linear(0.01, 1e-3))(step + 1, 100)


TWINS = {
    "RAdam": lambda: keras_demon.RAdam(0.01, beta_2=0.99, weight_decay=0.1, amsgrad=True),
    "warm-up": lambda: keras_demon.RAdam(OneStepAhead(), beta_2=0.99),
    "LazyAdam": lambda: keras_demon.LazyAdam(0.01),
    "Lookahead": lambda: keras_demon.Lookahead(keras_demon.Adam(0.01), 4, 0.3),
    "SWA": lambda: keras_demon.SWA(keras_demon.SGD(0.01, 0.9), 25, 7),
}


@pytest.mark.parametrize("name", TWINS)
def test_rules_and_wrappers(addons, name):
    weights, optimizer, batches = variables(START), TWINS[name](), BATCHES
    if name == "LazyAdam":
        batches = [
            [np.bincount([step % 5, 0, 0], g[:3], 5).astype("float32")]
            for step, (g,) in enumerate(BATCHES)
        ]
    path = list(run(optimizer, weights, batches))
    optimizer.finalize_variable_values(weights)
    assert_close([*path, weights[0].numpy()], addons[name], 1e-4)
