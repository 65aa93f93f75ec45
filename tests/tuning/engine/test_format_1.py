"""Folders that keras-demon 0.1 wrote open whole. stored/format-1.zip must never be rewritten."""

import shutil
from pathlib import Path

import keras_tuner
import numpy as np
import pytest

import tuning
from tests.tuning.stored import programs
from tuning import report, results

pytestmark = pytest.mark.every_backend

TRAIN = (
    *("train", "tests.tuning.stored.programs:problem", "--optimizer", "adam", "--holdout"),
    *("--learning-rate", 0.3, "--set", "schedule={name='plateau',patience=1,factor=0.5}"),
)


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(programs.__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def assert_same_curves(one, other):
    for ours, theirs in zip(results.read(one).runs, results.read(other).runs, strict=True):
        for name, curve in theirs.curves.items():
            np.testing.assert_allclose(ours.curves[name], curve, rtol=2e-3, err_msg=name)


def test_train_knows_its_run_and_resumes_from_its_checkpoint(old, command, trained):
    assert "already holds this run" in command(*TRAIN, "--out", old / "train").out
    assert command(*TRAIN, "--out", old / "train-unfinished").code == 0
    assert [fit.steps_taken for fit in trained] == [15]
    assert_same_curves(old / "train-unfinished", old / "train")


def test_tune_keeps_its_runs_and_resumes_from_its_checkpoint(old, command, trained):
    done = command("tune", old / "grid.toml", "--out", old / "tune-unfinished")
    assert ("1 done already" in done.out, [fit.steps_taken for fit in trained]) == (True, [15])
    assert_same_curves(old / "tune-unfinished", old / "tune")


@pytest.mark.parametrize("name", ["grid", "bayesian", "hyperband", "unfinished"])
def test_a_tuners_best_model_has_its_score(old, name):
    oracle = {
        "bayesian": "bayesian",
        "hyperband": keras_tuner.oracles.HyperbandOracle("val_loss", 2, 2, seed=1),
    }.get(name)
    tuner = tuning.Tuner(programs.build, oracle=oracle, directory=old, project_name=f"tuner-{name}")
    best = results.read(tuner.folder).configurations()[0]
    loss = tuner.get_best_models()[0].evaluate(programs.X[80:], programs.Y[80:], verbose=0)
    assert loss == pytest.approx(best.mean("validation"), rel=1e-4)
    assert tuner.get_best_hyperparameters()[0]["rate"] == best.settings["rate"]


@pytest.mark.backend("torch")
def test_a_new_search_keeps_a_tuners_old_files_and_a_report_reads_them(old):
    folder = old / "tuner-grid"
    assert "Demon SGDM" in report.write(folder).read_text()
    files = {path: path.read_bytes() for path in folder.glob("[rw][ue][ni]*/*")}
    journal = (folder / results.JOURNAL).read_bytes()
    tuner = tuning.Tuner(programs.build, directory=old, project_name=folder.name)
    tuner.search(programs.X, programs.Y, **programs.FIT)
    assert len(files) == 12
    assert all(path.read_bytes() == content for path, content in files.items())
    assert [path.read_bytes() for path in folder.glob("searches/*")] == [journal]
