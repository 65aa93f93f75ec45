import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import keras_demon
import model_zoo
from tuning import results, settings

SGDM = ("--optimizer", "demon-sgd", "--learning-rate", 0.05)
DATA = Path(os.environ.get("KERAS_DEMON_DATA", Path(__file__).parents[4] / "shared" / "data"))


def result(folder):
    return json.loads((folder / "result.json").read_text())


def assert_same_curves(one, other, tolerance=0.0):
    assert one["curves"].keys() == other["curves"].keys()
    for name, curve in one["curves"].items():
        np.testing.assert_allclose(curve, other["curves"][name], rtol=tolerance, err_msg=name)


@pytest.mark.skipif(not (DATA / "mnist").exists(), reason="needs MNIST in $KERAS_DEMON_DATA")
def test_the_vae_with_the_papers_settings(command, tmp_path):
    short = ("--epochs", 2, "--limit", 500, "--data-dir", DATA, "--out", tmp_path)
    done = command("train", "mnist-vae", "--optimizer", "sgdm", *short)
    assert done.code == 0
    assert "Demon, Table 12" in done.out
    run = results.read(tmp_path).runs[0]
    assert (run.status, run.limit, run.shortened, run.validation) == ("completed", 500, True, None)
    assert run.curves["learning_rate"] == pytest.approx([1e-3, 1e-5])
    assert run.sources["epochs"] == "given"
    assert run.sources["nesterov"] == "the library's default"
    assert {"keras", "backend", "platform", "cpus", "accelerators"} <= run.environment.keys()
    problem = model_zoo.get("mnist-vae")
    saved = model_zoo.load_model(tmp_path / "model.keras")
    assert problem.evaluate(saved, problem.load(DATA, limit=500).test) == pytest.approx(run.test)


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_one_seed_gives_one_result(command, toy, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        command("train", toy.noisy, *SGDM, "--seed", seed, "--out", tmp_path / name)
    assert_same_curves(result(tmp_path / "a"), result(tmp_path / "b"))
    assert result(tmp_path / "a")["test"] != result(tmp_path / "c")["test"]


@pytest.mark.long
def test_a_killed_run_resumes_to_the_unbroken_result(command, spawn, toy, tmp_path):
    plateau = ("--set", 'schedule={name="plateau", patience=2, factor=0.5}', "--holdout")
    run = (
        "train",
        toy.noisy,
        "--optimizer",
        "adam",
        "--learning-rate",
        0.3,
        "--epochs",
        12,
        *plateau,
    )
    killed = spawn("-m", "tuning", *run, "--out", tmp_path / "killed", TOY_DIES_AT=21)
    command(*run, "--out", tmp_path / "unbroken")
    assert killed.wait(300) == -signal.SIGKILL
    resumed = command(*run, "--out", tmp_path / "killed").out
    assert "epoch 7/12" in resumed
    assert "epoch 6/12" not in resumed
    assert_same_curves(result(tmp_path / "killed"), result(tmp_path / "unbroken"))
    assert len(set(result(tmp_path / "killed")["curves"]["learning_rate"])) > 1


@pytest.mark.parametrize("name", settings.NAMED_RATES)
def test_a_named_rate_is_the_librarys_default(name):
    chosen, _ = settings.resolve({"problem": "mnist-vae", "optimizer": name})
    assert chosen["learning_rate"] == pytest.approx(
        keras_demon.get(name).get_config()["learning_rate"]
    )


def test_a_stored_run_that_names_no_rate_goes_on_at_its_own(command, interrupt, toy, tmp_path):
    run = ("train", toy.plain, "--optimizer", "demon-muon", "--epochs", 4, "--out")
    command(*run, tmp_path / "unbroken", "--learning-rate", 1e-3)
    interrupt(2)
    command(*run, tmp_path / "old", "--learning-rate", 1e-3)
    request = tmp_path / "old" / "run.json"
    stored = json.loads(request.read_text())
    del stored["request"]["learning_rate"]
    request.write_text(json.dumps(stored))
    assert "learning_rate was 0.001, is now 0.0003" in command(*run, tmp_path / "old").err
    assert "epoch 2/4" not in command(*run, tmp_path / "old", "--learning-rate", 1e-3).out
    assert_same_curves(result(tmp_path / "old"), result(tmp_path / "unbroken"))


def test_divergence_is_a_result(command, toy, tmp_path):
    done = command(
        "train", toy.plain, "--optimizer", "sgd", "--learning-rate", 1e9, "--out", tmp_path
    )
    assert (done.code, "diverged" in done.out) == (0, True)
    assert (result(tmp_path)["status"], result(tmp_path)["test"]) == ("diverged", None)


def test_it_never_overwrites(command, toy, tmp_path):
    (tmp_path / "seed").write_text("1")
    run = ("train", toy.plain, *SGDM, "--data-dir", tmp_path, "--out", tmp_path / "run")
    command(*run)
    before = (tmp_path / "run" / "result.json").read_bytes()
    assert "already holds this run" in command(*run).out
    assert "seed was 0, is now 5" in command(*run, "--seed", 5).err
    (tmp_path / "seed").write_text("2")
    assert "data was" in command(*run).err
    (tmp_path / "run" / "run.json").unlink()
    assert "from other work" in command(*run).err
    assert (tmp_path / "run" / "result.json").read_bytes() == before


@pytest.mark.backend("tensorflow", "jax")
def test_several_devices_give_the_result_of_one(command, toy, tmp_path):
    # Batches of 16 among 3 devices, and a last batch of 2.
    run = ("train", toy.plain, "--optimizer", "demon-adam", "--learning-rate", 0.01)
    run += ("--set", "global_clipnorm=0.5")
    assert "on the CPU" in command(*run, "--out", tmp_path / "1").out
    assert "asks for 3 GPUs" in command(*run, "--devices", 3, "--out", tmp_path / "3").err
    assert "on 3 logical CPU" in command(*run, "--devices", "cpu:3", "--out", tmp_path / "3").out
    assert_same_curves(result(tmp_path / "1"), result(tmp_path / "3"), tolerance=1e-5)


@pytest.mark.parametrize("problem", ["own_step", "compiled"])
@pytest.mark.long
def test_several_devices_keep_a_models_own_step_and_its_xla(command, toy, tmp_path, problem):
    # Batches of 18 divide among 3 devices, and the last one, of 4, does not.
    run = ("--optimizer", "sgd", "--set", "batch_size=18", "--epochs", 2, "--learning-rate")
    command(
        "train", getattr(toy, problem), *run, 0.1, "--devices", "cpu:3", "--out", tmp_path / "3"
    )
    command("train", getattr(toy, problem), *run, 0.1, "--out", tmp_path / "1")
    assert_same_curves(result(tmp_path / "1"), result(tmp_path / "3"), tolerance=1e-5)


@pytest.mark.long
def test_a_cluster_gives_the_result_of_one_device(command, spawn, free_port, toy, tmp_path):
    run = ("train", toy.plain, *SGDM, "--set", "batch_size=43")  # The last batch has 1 example.
    command(*run, "--out", tmp_path / "alone")
    # As on resuming: each worker must find that its model is the one which the folder has seen.
    (tmp_path / "cluster").mkdir()
    shutil.copy(tmp_path / "alone" / results.REQUEST, tmp_path / "cluster")
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    workers = [
        spawn(
            *("-m", "tuning", *run, "--devices", "all", "--out", tmp_path / "cluster"),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index in range(2)
    ]
    outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(outputs)
    assert result(tmp_path / "cluster")["environment"]["devices"] == 2
    assert_same_curves(result(tmp_path / "alone"), result(tmp_path / "cluster"), tolerance=1e-5)
