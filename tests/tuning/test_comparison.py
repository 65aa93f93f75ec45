import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy import stats

import keras_demon
import tuning
from tests.tuning.support import FIT, HELD_OUT, Batches, X, Y, network
from tuning import comparison, results
from tuning.engine import rates
from tuning.errors import UsageError
from tuning.report import ties


def make_model():
    return network(keras.optimizers.SGD(1e-3))


def as_fitted(optimizer, seed, *data, callbacks=(), **fit):
    keras.utils.set_random_seed(seed)
    model = network(optimizer)
    model.fit(*data, callbacks=list(callbacks), **fit)
    return model


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
@pytest.mark.long
def test_the_verdict_the_model_the_optimizer_and_the_code_agree_with_fit(tmp_path, trained):
    fit, test = FIT | {"epochs": 4, "shuffle": False}, (X[:9], -Y[:9])
    own = {"optimizers": ["demon-adam"], "seeds": 2, "test_data": test, "directory": tmp_path}
    found = tuning.compare(make_model, X, Y, **own, **fit)
    table = found.table
    assert list(table) == ["validation", "test", "seeds", "trials", "seconds", "verdict"]
    assert set(table.index) == {"demon-adam", "yours", "yours as given"}
    assert (table.index[0], table.index[-1]) == (found.best, "yours as given")
    assert table.validation.is_monotonic_increasing and set(table.seeds) == {2}
    assert table.test.idxmin() == "yours as given"  # These labels are wrong, and select nothing.

    for method in table.index:
        models = [as_fitted(found.optimizer(method), seed, X, Y, **fit) for seed in (1, 2)]
        for split, data in (("validation", HELD_OUT), ("test", test)):
            scores = [model.evaluate(*data, verbose=0)[0] for model in models]
            assert table.loc[method, split] == pytest.approx(np.mean(scores), rel=2e-2, abs=1e-6)
        outputs = [keras.ops.convert_to_numpy(x(X)) for x in (found.model(method), models[0])]
        np.testing.assert_allclose(*outputs, atol=2e-3)
    exec(found.code, pasted := {})
    assert rates.peak(pasted["optimizer"]) == pytest.approx(rates.peak(found.optimizer()))
    assert found.verdict in found.report.read_text()
    runs = results.read(tmp_path).runs
    assert {run.seed for run in runs if run.test is not None} == {1, 2}
    assert {run.seed for run in runs if not run.fresh_seed} == {0}

    trained.clear()
    again = tuning.compare(make_model, X, Y, **own, **fit)
    assert not trained
    assert again.table.equals(table)


@pytest.mark.long
def test_a_stopped_comparison_carries_on_and_leaves_each_method_its_own_schedule(
    tmp_path, trained, interrupt
):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else rate)
    fit = {"epochs": 4, "validation_data": HELD_OUT, "callbacks": [halve], "verbose": 0}
    ours = {"mine": lambda rate: keras_demon.DemonSGD(rate)}

    def compare(name):
        options = {"optimizers": ours, "seeds": 1, "directory": tmp_path / name}
        return tuning.compare(make_model, Batches(), **options, **fit)

    interrupt(12)
    with pytest.raises(KeyboardInterrupt):
        compare("stopped")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("stopped/runs/*.json")}
    found = compare("stopped")
    assert before and before == {path: path.stat().st_mtime_ns for path in before}
    assert len(trained) == len(results.read(tmp_path / "stopped").runs) + 1
    for run in results.read(tmp_path / "stopped").runs:
        if run.fresh_seed:
            peak = run.settings.get("learning_rate", 1e-3)
            expected = [peak] * 4 if run.method == "mine" else peak / 2 ** np.arange(4)
            np.testing.assert_allclose(run.curves["learning_rate"], expected, rtol=1e-5)
    assert set(found.table.verdict) == {"best", "too few seeds to tell"}
    assert (len(found.callbacks("yours")), len(found.callbacks("mine"))) == (1, 0)


def test_only_adams_family_gets_the_models_weight_decay():
    decays = {"adamw-cosine": 0.2, "muon": 0.2, "demon-soap": 2.0, "rmsprop": None, "sgdm": None}
    methods = comparison._Methods(lambda: network(keras.optimizers.AdamW(1e-3, 0.2)), list(decays))
    found = {name: make(1e-3).get_config()["weight_decay"] for name, make in methods.makers.items()}
    assert found == pytest.approx(decays)


@pytest.mark.backend("torch")
@pytest.mark.long
def test_a_chief_and_a_worker_find_what_one_process_finds(spawn, free_port, tmp_path, monkeypatch):
    script = Path(__file__).with_name("user_comparison.py")
    compare = runpy.run_path(str(script))["compare"]
    cluster = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(free_port())}
    chief = spawn(script, tmp_path / "spread", KERASTUNER_TUNER_ID="chief", **cluster)
    alone = compare(tmp_path / "alone")
    for name, value in {**cluster, "KERASTUNER_TUNER_ID": "worker"}.items():
        monkeypatch.setenv(name, value)
    assert compare(tmp_path / "spread") is None
    output = chief.communicate(timeout=300)[0]
    assert chief.returncode == 0, output
    assert alone.verdict in output and alone.code in output


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (make_model, {"optimizers": ["demon-adm"]}, "Did you mean 'demon-adam'"),
        (make_model, {"optimizers": {"a": "adam"}}, "a function of the learning rate"),
        (make_model, {"seeds": 0}, "seeds is how many"),
        (lambda: keras.Sequential([keras.layers.Dense(1)]), {}, "must return a compiled model"),
        (make_model, {"validation_split": 0}, "validation"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, trained, model, options, message):
    with pytest.raises(UsageError, match=message):
        tuning.compare(model, X, Y, directory=tmp_path, **FIT | options)
    assert not trained


@pytest.mark.parametrize(("methods", "seeds"), [(2, 3), (3, 3), (5, 3), (5, 5)])
def test_equal_methods_have_a_loser_about_once_in_twenty(methods, seeds):
    random = np.random.default_rng(0)
    tables = random.normal(size=(2000, methods, seeds)) + 10 * random.normal(size=(2000, 1, seeds))
    named = [any(ties.behind(sorted(each.tolist(), key=np.mean))) for each in tables]
    assert 0.025 < np.mean(named) < 0.065


def test_two_methods_get_the_paired_t_test():
    for pair in np.random.default_rng(0).normal(size=(200, 2, 3)) + np.array([[0], [2]]):
        best, other = sorted(pair.tolist(), key=np.mean)
        assert ties.behind([best, other])[1] == (stats.ttest_rel(best, other).pvalue < ties.LEVEL)


def test_an_erratic_loser_hides_no_other_difference():
    assert ties.behind([[1, 2, 3], [1.5, 2.51, 3.49], [9, 90, 900]])[:2] == [False, True]


class Task(keras.Sequential):
    """Does as a keras-hub task does, with a shift for its preprocessing."""

    def fit(self, x, y, validation_data, **fit):
        held_out = validation_data[0] + 1, validation_data[1]
        return super().fit(x + 1, y, validation_data=held_out, **fit)

    def evaluate(self, x, *arguments, **keywords):
        return super().evaluate(x + 1, *arguments, **keywords)

    evaluate.__module__ = "keras_hub.src.utils.pipeline_model"


def test_a_keras_hub_task_takes_our_loop_and_all_data_is_preprocessed_once(tmp_path, capsys):
    def make_task():
        model = Task([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.03), "mse")
        return model

    data = {"validation_data": HELD_OUT, "test_data": HELD_OUT, "directory": tmp_path}
    found = tuning.compare(make_task, X, Y, epochs=2, optimizers=[], seeds=1, **data)
    assert "own loop" not in capsys.readouterr().out
    error = np.mean((found.model()(HELD_OUT[0] + 1) - HELD_OUT[1]) ** 2)
    assert found.table.iloc[0][["validation", "test"]].tolist() == pytest.approx([error] * 2, 1e-3)
