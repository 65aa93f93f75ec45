import csv
import errno
import os
import signal

import keras
import numpy as np
import pytest

from tuning import results
from tuning.cli import campaign
from tuning.engine.executor import Executor
from tuning.engine.folders import SearchFolder
from tuning.engine.problem_task import ProblemTask
from tuning.engine.trial import Trial
from tuning.results import methods, winners

RATES = 'optimizer = "demon-sgd"\nepochs = 2\nlearning_rate = {}\n'
TABLE_6 = """
epochs = [4, 5]
learning_rate = 0.4
momentum = 0.9

[[sweep]]
optimizer = "sgdm"
schedule = ["constant", { name = "plateau", patience = 1 }, { name = "step", at = [0.33, 0.66] }]

[[sweep]]
optimizer = "demon-sgd"
delay = [0.0, 0.75]
"""


def table(folder):
    with (folder / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "runs").glob("*.json")}


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
@pytest.mark.long("tensorflow")
def test_a_trial_equals_the_same_run_alone(command, grid_file, toy, tmp_path, trained, compiled):
    assert command("tune", grid_file(TABLE_6), "--seeds", 2, "--out", tmp_path / "grid").code == 0
    runs = results.read(tmp_path / "grid").runs
    assert len(runs) == 20
    assert len(compiled) == {"tensorflow": 3, "jax": 6, "torch": 0}[keras.backend.backend()]
    assert sum(fit.steps_taken for fit in trained) < 0.7 * sum(run.steps for run in runs)
    assert any(
        len(set(r.curves["learning_rate"])) > 1 for r in runs if "plateau" in str(r.settings)
    )
    task = ProblemTask(toy.noisy, 16, holdout=True)
    for run in runs[10:]:
        expected = Executor(SearchFolder(tmp_path)).run(task, Trial(run.settings, run.seed)).run
        for name, curve in expected.curves.items():
            np.testing.assert_allclose(
                run.curves[name], curve, rtol=1e-4, err_msg=str(run.settings)
            )
    same = ("--optimizer", "demon-sgd", "--learning-rate", 0.4, "--momentum", 0.9, "--delay", 0.75)
    command(
        "train",
        toy.noisy,
        *same,
        "--epochs",
        5,
        "--seed",
        1,
        "--holdout",
        "--out",
        tmp_path / "one",
    )
    one = results.read(tmp_path / "one").runs[0]
    assert (one.settings, one.seed) == (runs[-1].settings, runs[-1].seed)
    assert (one.validation, one.test) == pytest.approx(
        (runs[-1].validation, runs[-1].test), rel=1e-4
    )


def test_divergence_edges_extension_and_reruns(command, grid_file, tmp_path):
    out = tmp_path / "out"
    done = command("tune", grid_file(RATES.format([1e9, 1e8, 1e7, 1e6, 0.03])), "--out", out)
    assert [row["status"] for row in table(out)] == ["diverged"] * 4 + ["completed"]
    assert [bool(row["validation"] and row["test"]) for row in table(out)] == [False] * 4 + [True]
    assert "The best learning_rate, 0.03, is the lowest tried" in done.out
    before = files(out)
    wider = grid_file(RATES.format([1e-5, 1e9, 0.03]))
    done = command("tune", wider, "--rerun-best", 1, "--rerun-seeds", 3, "--out", out)
    assert "grid's edge" not in done.out
    assert before.items() < files(out).items()
    assert len(files(out)) == 8
    best = results.read(out).configurations()[0]
    assert (best.settings["learning_rate"], [run.seed for run in best.runs]) == (0.03, [0, 1, 2])
    assert len(table(out)) == 5


def test_other_data_is_never_taken_for_done(command, grid_file, tmp_path):
    scores = []
    for data, extra in (("1", ()), ("2", ()), ("2", ("--limit", 50)), ("1", ())):
        (tmp_path / "seed").write_text(data)
        command(
            "tune", grid_file(RATES.format(0.01)), "--data-dir", tmp_path, *extra, "--out", tmp_path
        )
        scores += [row["validation"] for row in table(tmp_path)]
    assert len(set(scores)) == len(files(tmp_path)) == 3
    assert scores[0] == scores[3]


def test_a_full_disk_loses_nothing(command, grid_file, tmp_path, monkeypatch):
    grid, out, fsync = grid_file(RATES.format([0.01, 0.02, 0.03])), tmp_path / "out", os.fsync

    def full_after_two_runs(descriptor):
        if len(list(out.glob("runs/[!.]*"))) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_two_runs)
        failed = command("tune", grid, "--out", out)
    assert (failed.code, "No space left" in failed.err) == (1, True)
    before = files(out)
    assert (len(before), results.read(out).planned) == (2, 3)
    assert "2 done already, 1 to go" in command("tune", grid, "--out", out).out
    assert before.items() < files(out).items()
    assert len(table(out)) == 3


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_a_long_run_resumes_from_its_checkpoint(command, grid_file, tmp_path, trained, interrupt):
    interrupt(3)
    for out in ("broken", "broken", "unbroken"):
        command("tune", grid_file(RATES.format(0.01)), "--epochs", 4, "--out", tmp_path / out)
    assert [fit.steps_taken for fit in trained] == [24, 8, 32]
    assert table(tmp_path / "broken") == table(tmp_path / "unbroken")


@pytest.mark.backend("torch")
def test_a_change_outside_the_problems_file_is_seen(command, grid_file, tmp_path, toy, monkeypatch):
    train = ("train", toy.noisy, "--optimizer", "sgd", "--epochs", 1, "--out", tmp_path / "one")
    scores = []
    for scale in ("1", "2", "1"):
        monkeypatch.setenv("TOY_SCALE", scale)
        command("tune", grid_file(RATES.format(0.01)), "--out", tmp_path)
        scores += [row["validation"] for row in table(tmp_path)]
        assert ("model or score has changed" in command(*train).err) == (scale == "2")
    assert scores[0] == scores[2] != scores[1]
    assert len(files(tmp_path)) == 2


def test_a_dry_run_counts_and_writes_nothing(command, grid_file, tmp_path, monkeypatch):
    monkeypatch.setattr(campaign, "MEASURE_SECONDS", 0.1)
    done = command("tune", grid_file(TABLE_6), "--seeds", 3, "--dry-run", "--out", tmp_path / "out")
    assert "30 runs" in done.out
    assert "Estimated time" in done.out
    assert not (tmp_path / "out").exists()
    done = command("tune", "padam-mnist-vae", "--dry-run", "--data-dir", tmp_path)
    assert (done.code, "80 runs" in done.out, "No time estimate" in done.out) == (0, True, True)


def test_a_value_that_only_the_library_can_judge_is_refused_first(command, grid_file, tmp_path):
    grid = grid_file(
        'optimizer = "sgdm"\nschedule = ["constant", { name = "step", at = [0.7, 0.5] }]'
    )
    assert "must rise" in command("tune", grid, "--out", tmp_path / "out").err
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_a_killed_workers_run_goes_to_another(
    command, spawn, free_port, grid_file, tmp_path, monkeypatch
):
    arguments = ("tune", grid_file(RATES.format([0.01, 0.02, 0.03])), "--seeds", 2, "--out")
    cluster = {"KERASTUNER_ORACLE_PORT": free_port(), "KERAS_DEMON_LEASE_SECONDS": 2}
    out = tmp_path / "cluster"
    chief = spawn("-m", "tuning", *arguments, out, KERASTUNER_TUNER_ID="chief", **cluster)
    doomed = spawn(
        "-m", "tuning", *arguments, out, KERASTUNER_TUNER_ID="a", TOY_DIES_AT=9, **cluster
    )
    command(*arguments, tmp_path / "alone")
    assert doomed.wait(300) == -signal.SIGKILL
    before = files(out)
    assert len(before) == 1
    for name, value in {
        **cluster,
        "KERASTUNER_TUNER_ID": "b",
        "KERASTUNER_ORACLE_IP": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert "differ from the chief's" in command(*arguments, out, "--limit", 30).err
    assert command(*arguments, out).code == 0
    output = chief.communicate(timeout=300)[0]
    assert chief.returncode == 0, output
    assert "Waiting for workers at 127.0.0.1:" in output
    assert before.items() < files(out).items()
    assert table(out) == table(tmp_path / "alone")


def test_only_validation_selects():
    def run(rate, validation, test):
        common = {"status": "completed", "metric": "f1", "maximize": True, "seed": 0, "curves": {}}
        return results.Run(
            settings={"learning_rate": rate}, validation=validation, test=test, **common
        )

    runs = [run(0.1, 50, 99), run(0.3, None, None), run(1.0, 60, 10)]
    ((entry,),) = methods.contests(results.Results("", runs, 3)).values()
    contest = entry.configurations
    assert [each.settings["learning_rate"] for each in contest] == [1.0, 0.1, 0.3]
    assert winners.edges(contest) == {"learning_rate": "highest"}
