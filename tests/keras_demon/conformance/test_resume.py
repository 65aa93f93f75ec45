"""A run that is saved, and resumed in a new process, equals an unbroken one."""

import shutil

import keras
import numpy as np
import pytest

import keras_demon
from tests.keras_demon.conformance import resume
from tests.keras_demon.support import (
    BACKEND,
    CLASS_NAMES,
    assert_close,
    finish,
    fit,
    start_python,
)

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.xdist_group("resume"),
    pytest.mark.long,
    pytest.mark.slow_on("jax", "torch"),
]
KINDS = ["keras", "weights", "backup"] + ["checkpoint"] * (BACKEND == "tensorflow")
OTHER_BACKEND = {"tensorflow": "torch", "torch": "jax", "jax": "tensorflow"}[BACKEND]


class SaveEverything(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_epoch_end(self, epoch, logs=None):
        if epoch + 1 == resume.SAVED_AFTER:
            self.model.save(self.folder / "model.keras")
            self.model.save_weights(self.folder / "model.weights.h5")
            shutil.copytree(self.folder / "live", self.folder / "backup")
            if BACKEND == "tensorflow":
                import tensorflow as tf

                tf.train.Checkpoint(model=self.model).write(str(self.folder / "checkpoint"))


QUICK = ["demon-adam", "yellowfin"]
GROUPS = {"quick": QUICK, "others": [name for name in CLASS_NAMES if name not in QUICK]}


@pytest.fixture(scope="module", params=["quick", pytest.param("others", marks=pytest.mark.slow)])
def runs(tmp_path_factory, request):
    root, unbroken = tmp_path_factory.mktemp("runs"), {}
    for name in GROUPS[request.param]:
        model = resume.compiled_model(name, seed=0)
        backup = keras.callbacks.BackupAndRestore(root / name / "live")
        callbacks = [backup, SaveEverything(root / name), keras_demon.FitHorizon()]
        fit(model, resume.EPOCHS, callbacks=callbacks)
        unbroken[name] = model.get_weights()
    finish(start_python("-m", resume.__name__, root, *KINDS))
    finish(start_python("-m", resume.__name__, root, "keras", KERAS_BACKEND=OTHER_BACKEND))
    return root, unbroken


@pytest.mark.parametrize("kind", KINDS)
def test_resume(runs, kind):
    root, unbroken = runs
    for name, weights in unbroken.items():
        assert_close(np.load(root / name / f"{kind}-{BACKEND}.npz").values(), weights, 1e-7)


def test_resume_on_another_backend(runs):
    root, unbroken = runs
    for name, weights in unbroken.items():
        assert_close(np.load(root / name / f"keras-{OTHER_BACKEND}.npz").values(), weights)
