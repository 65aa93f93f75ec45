import json

import pytest

TRAIN = ("train", "mnist-vae", "--optimizer")


def test_listings(command):
    problems = {row["name"]: row for row in json.loads(command("problems", "--json").out)}
    assert len(problems) == 12
    assert {"parameters": 1133844, "batch_size": 100, "epochs": [50, 100, 200]}.items() <= problems[
        "mnist-vae"
    ].items()
    sizes = {
        row["name"]: row["configurations"] for row in json.loads(command("grids", "--json").out)
    }
    assert (sizes["padam-mnist-vae"], sizes["momentum-schedules"], sizes["delay-ablation"]) == (
        16,
        9,
        24,
    )
    assert all(name in command("grids").out for name in sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "mnist-vea", "--optimizer", "adam"), "Did you mean 'mnist-vae'"),
        (("train", "missing.py:problem", "--optimizer", "adam"), "There is no file"),
        ((*TRAIN, "demon-sgdm"), "Did you mean 'demon-sgd'"),
        ((*TRAIN, "sgdm", "--delay", 0.5), "sgdm has no delay"),
        ((*TRAIN, "adam", "--epochs", 0), "epochs must be a whole number"),
        ((*TRAIN, "adam", "--set", "batchsize=3"), "Did you mean 'batch_size'"),
        ((*TRAIN, "adam", "--set", "epsilon"), "Expected KEY=VALUE"),
        ((*TRAIN, "adam", "--momentum", 0.9, "--set", "beta_1=0.8"), "momentum is given twice"),
        ((*TRAIN, "adam", "--devices", "two"), "--devices takes a number"),
        ((*TRAIN, "adam", "--final", "samples=3"), "no final step"),
        ((*TRAIN, "adam", "--data-dir", "nowhere"), "nowhere"),
        (("tune", "padam-mnist"), "Did you mean 'padam-mnist-vae'"),
        (("tune", "missing.toml"), "Cannot read missing.toml"),
        (("tune", "v4-mnist-vae", "--seeds", 99), "limit is 100,000"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(command, tmp_path, arguments, message):
    done = command(*arguments, "--out", tmp_path / "out")
    assert done.code != 0
    assert message in done.err
    assert not (tmp_path / "out").exists()


def test_help_listings_and_mistakes_import_no_keras(spawn):
    script = """if True:
        import contextlib, sys
        from tuning.cli import main
        for line in ("--help", "grids", "problems", "tune v4-mnist-vae --seeds 99 --out x",
                     "train mnist-vae --optimizer adam --delay 0.5 --out x"):
            sys.argv = ["keras-demon", *line.split()]
            with contextlib.suppress(SystemExit):
                main()
        sys.exit(str(sorted({"keras", "tensorflow", "keras_tuner"} & sys.modules.keys())))
    """
    assert spawn("-c", script).communicate(timeout=60)[0].count("[]\n") == 1


def test_a_run_prints_its_own_lines_alone(spawn, toy, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    arguments = "train", toy.compiled, "--optimizer", "demon-adam", "--out", tmp_path
    first, *lines = spawn("-m", "tuning", *arguments).communicate(timeout=300)[0].splitlines()
    assert first == "Loading TensorFlow."
    assert lines[0].split() == ["setting", "value", "from"]
    assert [x.split()[0] for x in lines[-7:]] == [
        "Training",
        *["epoch"] * 4,
        "Completed:",
        "Result:",
    ]


@pytest.mark.parametrize(
    ("level", "ending", "is_shown"),
    [(None, "pass", False), (None, "raise ImportError", True), ("0", "pass", True)],
)
def test_tensorflows_messages_show_if_it_fails_or_they_are_asked_for(
    spawn, tmp_path, monkeypatch, level, ending, is_shown
):
    (tmp_path / "tensorflow.py").write_text(f"import os\nos.write(2, b'NOISE')\n{ending}")
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    script = "from tuning.cli import quieten; quieten(); import tensorflow; raise OSError"
    variables = {"TF_CPP_MIN_LOG_LEVEL": level} if level else {}
    output = spawn("-c", script, PYTHONPATH=tmp_path, **variables).communicate(timeout=60)[0]
    assert ("NOISE" in output) == is_shown
    assert "Traceback" in output  # What comes afterwards is not hidden.
