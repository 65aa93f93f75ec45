"""The programs in examples/ run as a user would run them, and survive a kill."""

import re

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.keras_demon.support import finish, start_python
from tuning import report, results


def kill_at(marker, *arguments):
    with start_python("-u", *arguments) as process:
        seen = any(marker in line for line in process.stdout)
        process.kill()
    assert seen


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A small network that has learnt to tell even digits from odd ones."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(64, 32, activation="relu"), keras.layers.BatchNormalization()]
    features = keras.Sequential([keras.Input((32, 32, 3)), *layers])
    model = keras.Sequential([features, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    digits = load_digits()
    model.fit(np.kron(digits.images[..., None] / 4 - 1, np.ones((4, 4, 3))), digits.target % 2)
    path = tmp_path_factory.mktemp("pretrained") / "backbone.keras"
    features.save(path)
    return path


@pytest.mark.long
def test_fine_tuning_ends_with_a_model_whose_decay_is_over(backbone, tmp_path):
    finish(start_python("examples/fine_tune.py", backbone, "--out", tmp_path, "--epochs", 2))
    optimizer = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert (optimizer.total_steps, int(optimizer.iterations), optimizer.beta_1) == (90, 90, 0)
    assert optimizer.get_config()["learning_rate"] == pytest.approx(1e-4)


@pytest.mark.long
def test_a_killed_gan_carries_on_both_decays(tmp_path):
    command = "examples/gan.py", "--epochs", 12, "--out", tmp_path
    kill_at("Epoch 3/12", *command)
    output = finish(start_python(*command))
    assert "Epoch 1/12" not in output
    assert "Steps taken: [684, 684]" in output  # 12 epochs of 57 batches.
    for name in ("generator", "critic"):
        momenta = list(map(float, re.findall(f"{name}_beta_1: (\\S+)", output)))
        left = np.arange(len(momenta))[::-1] / 12
        np.testing.assert_allclose(momenta, left / (1 + left), atol=1e-4)
    assert (tmp_path / "samples.png").exists()


@pytest.mark.long
def test_a_killed_search_resumes_and_has_a_report(backbone, tmp_path):
    folder = tmp_path / "search"
    command = "examples/search.py", backbone, "--out", folder
    kill_at("Trial 0001", *command)
    before = {path: path.stat().st_mtime_ns for path in folder.glob("runs/[!.]*.json")}
    assert 2 <= len(before) < 6
    finish(start_python(*command))
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert len(results.read(folder).configurations()) == 6
    assert "keras_demon.DemonAdam(" in report.write(folder).read_text()
