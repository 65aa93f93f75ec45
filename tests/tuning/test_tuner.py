"""`Tuner` as a drop-in for keras-tuner, and as the keeper of a folder."""

import math
import runpy
import signal
from pathlib import Path

import keras
import keras_tuner
import pytest

import keras_demon
import tuning
from tests.tuning.support import FIT, HELD_OUT, X, Y, best_score, builder, network, runs_of
from tuning import results, storage
from tuning.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")
on_each = pytest.mark.every_backend
on_torch = pytest.mark.backend("torch")  # Which compiles nothing, so is the quickest.

SCRIPT = Path(__file__).with_name("user_search.py")


def loss_of(model):
    return model.evaluate(*HELD_OUT, verbose=0)[0]


@on_each
def test_run_trial_may_change_the_arguments(make, trained):
    class Batches(tuning.Tuner):
        def run_trial(self, trial, *data, **fit):
            fit["batch_size"] = trial.hyperparameters.Choice("batch", [8, 32])
            return super().run_trial(trial, *data, **fit)

    for _ in range(2):
        tuner = make(builder([0.01]), kind=Batches, executions_per_trial=2)
        tuner.search(X, Y, **FIT)
    assert ([run.steps for run in runs_of(tuner)], len(trained)) == ([16, 16, 4, 4], 4)
    assert [run.seed for run in tuner.rerun_best(1, seeds=3)[0].runs] == [0, 1, 2]
    assert trained[-1].steps_taken == 16


@on_torch
def test_run_trial_may_return_its_own_score_of_the_tuners_histories(make):
    class Gap(tuning.Tuner):
        def run_trial(self, trial, *data, **fit):
            (history,) = super().run_trial(trial, *data, **fit)
            return 10 + history.history["val_loss"][-1]

    tuner = make(builder([0.01]), kind=Gap)
    tuner.search(X, Y, **FIT)
    assert best_score(tuner) == pytest.approx(10 + loss_of(tuner.get_best_models()[0]))


@on_each
def test_run_trial_may_do_everything_itself(make, trained):
    class Own(tuning.Tuner):
        def run_trial(self, trial, x, y, **_):
            model = self.hypermodel.build(trial.hyperparameters)
            return model.fit(x, y, epochs=2, validation_data=HELD_OUT)

    for _ in range(2):
        tuner = make(builder([0.01]), kind=Own)
        tuner.search(X, Y)
    assert (len(trained), trained[0].model.optimizer.total_steps) == (1, 6)
    assert best_score(tuner) == pytest.approx(loss_of(tuner.get_best_models()[0]))


@on_each
def test_any_function_can_be_tuned_and_resumes(make):
    calls = []

    class Parabola(tuning.Tuner):
        def run_trial(self, trial, centre):
            calls.append(a := trial.hyperparameters.Int("a", 0, 3))
            if len(calls) == 3:
                raise KeyboardInterrupt
            return [(a - centre) ** 2, {"val_loss": 1.0}]

    with pytest.raises(KeyboardInterrupt):
        make(None, kind=Parabola).search(2)
    make(None, kind=Parabola).search(2)
    later = make(None, kind=Parabola)
    assert (calls, later.get_best_hyperparameters()[0]["a"]) == ([0, 1, 2, 2, 3], 2)
    assert best_score(later) == 0.5
    with pytest.raises(UsageError, match="left no model"):
        later.get_best_models()
    with pytest.raises(ValueError, match="hypermodel=None"):
        make(None)


@on_each
def test_optimizer_and_loss_replace_those_of_build(make):
    def build(hp):
        hp.Boolean("again")
        return network("sgd", weighted_metrics=["mse"], steps_per_execution=2)

    tuner = make(build, "val_mae", optimizer=keras_demon.DemonAdam(0.003), loss="mae")
    tuner.search(X, Y, **FIT)
    one, other = runs_of(tuner)
    assert one.optimizer["class_name"] == "DemonAdam"
    assert one.scores == other.scores
    assert one.scores["val_loss"] == pytest.approx(one.scores["val_mae"])
    assert "val_mse" in one.scores


@on_each
def test_tensorboard_gets_a_folder_for_each_run_and_hooks_are_called(make, tmp_path):
    ended = []

    class Hooked(tuning.Tuner):
        def on_epoch_end(self, trial, model, epoch, logs=None):
            ended.append((trial.trial_id, epoch, "val_loss" in logs))

    board = keras.callbacks.TensorBoard(tmp_path / "logs")
    make(builder([0.01, 0.02]), kind=Hooked).search(X, Y, **FIT, callbacks=[board])
    folders = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("events.*")}
    parts = ("", "/train", "/validation")  # The first holds the hyperparameters.
    assert folders == {f"logs/000{i}/execution0{part}" for i in range(2) for part in parts}
    assert ended == [(f"000{i}", epoch, True) for i in range(2) for epoch in range(2)]


@on_each
def test_skipped_models_do_not_end_a_search(make):
    def build(hp):
        return network("sgd", keras.layers.Dense(hp.Choice("width", [2, 50, 60, 70, 3])))

    tuner = make(build, max_model_size=100)
    tuner.search(X, Y, **FIT)
    assert [run.settings["width"] for run in runs_of(tuner)] == [2, 3]
    with pytest.raises(RuntimeError, match="Oversized model"):
        make(build, max_model_size=5, project_name="q").search(X, Y, **FIT)


@on_each
def test_hyperband_over_a_small_space_gives_each_budget_a_complete_decay(make, trained):
    tuner = make(builder([1e30, 1e-4, 1e-3, 1e-2]), max_epochs=9, factor=3)
    tuner.search(X, Y, **FIT)
    ended = [(fit.epochs, fit.model.optimizer) for fit in trained if not fit.progress.diverged]
    assert [epochs for epochs, _ in ended] == [1, 1, 1, 3, 3, 9]
    assert all(int(x.iterations) == x.total_steps == 4 * epochs for epochs, x in ended)
    assert tuner.get_best_hyperparameters()[0]["tuner/epochs"] == 9


@on_torch
@pytest.mark.parametrize("oracle", [None, "random", "bayesian"])
def test_a_sampling_search_can_be_lengthened(make, trained, oracle):
    def build(hp):
        return network(keras_demon.DemonSGD(hp.Float("rate", 1e-3, 1e3, sampling="log")))

    for count in (3, 5):
        tuner = make(build, oracle=oracle, max_trials=count)
        tuner.search(X, Y, **FIT)
    assert len(tuner.oracle.trials) == 5
    assert len(trained) == len(runs_of(tuner)) >= 4


@on_torch
def test_an_oracle_may_come_first_and_shows_its_trials(tmp_path):
    oracle = keras_tuner.oracles.GridSearchOracle(["val_loss", "val_mae"])
    tuner = tuning.Tuner(oracle, builder([0.01, 0.02]), directory=tmp_path)
    tuner.search(X, Y, **FIT)
    assert [trial.score for trial in oracle.trials.values()] == [
        pytest.approx(run.curves["val_loss"][-1] + run.curves["val_mae"][-1])
        for run in runs_of(tuner)
    ]


@on_torch
def test_mistakes_are_named(make):
    with pytest.raises(UsageError, match="needs validation_data"):
        make(builder([0.1])).search(X, Y)
    with pytest.raises(UsageError, match="Did you mean 'val_mae'"):
        make(builder([0.1]), objective=keras_tuner.Objective("val_maee", "min")).search(X, Y, **FIT)
    with pytest.raises(TypeError, match="epoch"):
        make(builder([0.1])).search(X, Y, epoch=3)
    with pytest.raises(UsageError, match="one length"):
        make(builder([0.1])).search(X, Y[1:], **FIT)
    with pytest.raises(UsageError, match="for the hyperband oracle"):
        make(builder([0.1]), oracle="random", max_epochs=3)
    with pytest.raises(RuntimeError, match="3 trials in a row"):
        make(builder([0.1, 0.2, 0.3, 0.4])).search(X[:, :3], Y, **FIT)
    assert "fit" not in vars(keras.Model)


@on_each
def test_overwrite_removes_only_what_a_tuner_wrote_and_no_running_search(make, tmp_path):
    folder = tmp_path / "p"
    own = {folder / name for name in ("data.csv", "runs/notes.json", "weights/mine.npz")}
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    make(builder([0.01]), overwrite=True).search(X, Y, **FIT)
    with storage.locked(folder), pytest.raises(UsageError, match="Another process"):
        make(builder([0.01]), overwrite=True)
    assert len(runs_of(make(builder([0.01])))) == 1
    assert make(builder([0.01]), overwrite=True).oracle.trials == {}
    assert set(filter(Path.is_file, folder.rglob("[!.]*"))) == own
    (folder / "trials.csv").write_text("mine")
    with pytest.raises(UsageError, match="no Tuner wrote"):
        make(builder([0.01]), overwrite=True).search(X, Y, **FIT)


@on_each
def test_searches_that_share_a_folder_keep_their_own_weights(make):
    def other_model(hp):
        model = builder([0.02])(hp)
        model.layers[0].activation = keras.ops.tanh
        return model

    first, second, wider = make(builder([0.02])), make(builder([0.02])), make(builder([0.02, 0.03]))
    first.search(X, Y, **FIT)
    second.search(X, -Y, **FIT)
    wider.search(X, Y, **FIT)
    assert loss_of(first.get_best_models()[0]) == pytest.approx(best_score(first), rel=1e-5)
    later = make(builder([0.02]))
    later.reload()
    assert best_score(later) == best_score(second) != best_score(first)
    with pytest.raises(UsageError, match="another model"):
        make(other_model).get_best_models()
    with pytest.raises(UsageError, match="holds no search with this space"):
        make(builder([0.5])).get_best_models()


@on_each
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_searching_again_mends_lost_weights(make, harm):
    tuner = make(builder([0.02]))
    tuner.search(X, Y, **FIT)
    harm(*tuner.folder.glob("weights/*"))
    with pytest.raises(UsageError, match="Run the search again"):
        tuner.get_best_models()
    tuner.search(X, Y, **FIT)
    assert loss_of(tuner.get_best_models()[0]) == pytest.approx(best_score(tuner), rel=1e-5)


@on_each
def test_rerun_best_outlives_the_process_until_a_new_trial_comes(make, trained):
    def build(hp):
        return network(keras_demon.DemonSGD(hp.Float("rate", 0.01, 0.02)))

    tuner = make(build, max_trials=2)
    tuner.search(X, Y, **FIT)
    (best,) = tuner.rerun_best(1, seeds=3)
    assert (len(trained), [run.seed for run in best.runs]) == (4, [0, 1, 2])
    later = make(build, max_trials=2)
    assert best_score(later) == best_score(tuner) == best.mean("validation")
    later.search(X, Y, **FIT)
    assert (best_score(later), len(runs_of(later)), len(trained)) == (best_score(tuner), 4, 4)
    make(build, max_trials=3).search(X, Y, **FIT)
    assert best_score(make(build)) == min(run.validation for run in runs_of(tuner))


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("search/runs/*.json")}


@on_torch
@pytest.mark.long
def test_a_killed_search_resumes_as_chief_and_worker(
    spawn, free_port, tmp_path, monkeypatch, trained
):
    assert spawn(SCRIPT, tmp_path, DIES_AT=3).wait(300) == -signal.SIGKILL
    before = files(tmp_path)
    with (tmp_path / "search" / "oracle.jsonl").open("a") as journal:
        journal.write('{"id": "torn')
    cluster = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(free_port())}
    chief = spawn(SCRIPT, tmp_path, KERASTUNER_TUNER_ID="chief", **cluster)
    with monkeypatch.context() as worker:
        for name, value in {**cluster, "KERASTUNER_TUNER_ID": "worker"}.items():
            worker.setenv(name, value)
        script = runpy.run_path(str(SCRIPT))
        script["search"](tmp_path)
    output = chief.communicate(timeout=300)[0]
    assert chief.returncode == 0, output
    assert len(before) == 3
    assert before.items() < files(tmp_path).items()
    tuner = script["search"](tmp_path)
    runs = results.read(tuner.folder).runs
    assert (len(trained), len(files(tmp_path))) == (3, 6)
    assert {(run.settings.get("rate"), run.settings["learning_rate"]) for run in runs} == {
        (rate, learning_rate) for rate in (None, 0.1, 0.4) for learning_rate in (0.01, 0.1)
    }
    assert math.isfinite(tuner.get_best_models()[0].evaluate(script["X"], script["Y"], verbose=0))


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("demon-adam", [1e-5, 3e-5, 1e-4, 3e-4, 1e-3]),
        ("demon-soap", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
        ("demon-muon", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
        ("soap", [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]),
    ],
)
def test_the_rates_that_a_space_declares(name, rates):
    hp = keras_tuner.HyperParameters()
    tuning.demon_space(hp, name)
    assert hp.space[0].values == rates
