import math
import runpy
import signal
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest

import keras_demon
import tuning
from tuning import results
from tuning.errors import UsageError
from tuning.loop import Loop
from tuning.search import fitting

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")

SCRIPT = Path(__file__).with_name("user_search.py")
rng = np.random.default_rng(0)
X = rng.normal(size=(80, 4)).astype("float32")
Y = X[:, :1] - 2 * X[:, 1:2]
# Unseeded on torch, dropout draws from a stream that `fit` and our loop seed differently.
DROPOUT_SEED = 1 if keras.backend.backend() == "torch" else None
FIT = {"epochs": 2, "batch_size": 16, "validation_split": 0.2, "verbose": 0}


def network(optimizer, *middle):
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(4), *middle, keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def builder(rates):
    return lambda hp: network(
        tuning.demon_space(hp, "demon-sgd", learning_rate=rates, momentum=0.5)
    )


@pytest.fixture
def make(tmp_path):
    return lambda build, **keywords: tuning.Tuner(
        build, directory=tmp_path, project_name="p", **keywords
    )


@pytest.fixture
def trained(monkeypatch):
    """The model that each run trained."""
    models, fit = [], fitting.Fitter.fit

    def spy(*arguments):
        model, history = fit(*arguments)
        models.append(model)
        return model, history

    monkeypatch.setattr(fitting.Fitter, "fit", spy)
    return models


def by_stock_fit(build, run, steps, *data, **fit):
    hp = keras_tuner.HyperParameters()
    hp.values = dict(run.settings)
    keras.utils.set_random_seed(run.seed)
    model = build(hp)
    model.optimizer.total_steps = steps
    return model.fit(*data, **fit).history


@pytest.mark.every_backend
def test_trials_share_programs_and_equal_plain_fits(make, trained):
    def build(hp):
        dropout = keras.layers.Dropout(hp.Choice("dropout", [0.1, 0.5]), seed=DROPOUT_SEED)
        return network(tuning.demon_space(hp, learning_rate=[1e-3, 1e-2], momentum=0.9), dropout)

    tuner = make(build, objective="val_mae", executions_per_trial=2)
    tuner.search(X, Y, **FIT, shuffle=False)
    runs = results.read(tuner.folder).runs
    assert isinstance(tuner, keras_tuner.Tuner)
    assert (len(runs), len(set(map(id, trained)))) == (8, 2)  # A program for each dropout rate.
    for run in runs[3::4]:
        expected = by_stock_fit(build, run, 8, X, Y, **FIT, shuffle=False)
        for name, curve in expected.items():
            np.testing.assert_allclose(run.curves[name], curve, rtol=1e-4)
    assert runs[-1].optimizer["config"]["learning_rate"] == 1e-2
    assert runs[-1].curves["momentum"] == pytest.approx([45 / 53, 9 / 17])  # Steps 3 and 7 of 8.
    best = results.read(tuner.folder).configurations()[0]
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(best.mean("validation"))
    later = make(build, objective="val_mae", executions_per_trial=2)
    assert later.get_best_hyperparameters()[0]["dropout"] == best.settings["dropout"]
    _, error = later.get_best_models()[0].evaluate(X[64:], Y[64:], verbose=0)
    assert error == pytest.approx(best.runs[0].validation, rel=1e-5)


def test_the_last_epoch_is_scored_and_divergence_ends_only_its_trial(make, capsys):
    def build(hp):
        return network(keras.optimizers.SGD(hp.Choice("rate", [1e9, 1e8, 1e7, 1e6, 0.02, 0.001])))

    spoil = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * (-1 if epoch else 1))
    tuner = make(build)
    tuner.search(X, Y, **FIT | {"verbose": 1}, callbacks=[spoil])
    runs = results.read(tuner.folder).runs
    assert [run.status for run in runs] == ["diverged"] * 4 + ["completed"] * 2
    assert runs[4].validation == runs[4].curves["val_loss"][-1] > runs[4].curves["val_loss"][0]
    assert len(tuner.get_best_hyperparameters(9)) == 2
    assert capsys.readouterr().out.count("diverged") == 4


def test_extending_reruns_nothing_and_changes_reuse_nothing(make, trained):
    def search(build, y=Y, **changes):
        trained.clear()
        tuner = make(build)
        tuner.search(X, y, **FIT | changes)
        return tuner

    assert search(builder([1e-4, 1e-2])).edges() == {"learning_rate": "highest"}
    wider = search(builder([1e-5, 1e-4, 1e-2, 1e9]))
    assert (len(trained), wider.edges()) == (2, {})
    (best,) = wider.rerun_best(1, seeds=3)
    assert (len(trained), [run.seed for run in best.runs]) == (4, [0, 1, 2])
    assert wider.oracle.get_best_trials()[0].score == pytest.approx(best.mean("validation"))
    assert (search(builder([1e-2])).get_best_hyperparameters()[0]["learning_rate"], trained) == (
        1e-2,
        [],
    )

    def other_model(hp):
        optimizer = tuning.demon_space(hp, "demon-sgd", learning_rate=[1e-2], momentum=0.5)
        return network(optimizer, keras.layers.ReLU())

    for build, changes in (
        (other_model, {}),
        (builder([1e-2]), {"y": -Y}),
        (builder([1e-2]), {"epochs": 3}),
    ):
        assert len(results.read(search(build, **changes).folder).runs) == len(trained) == 1


def test_tf_data_of_unknown_length(make, trained):
    import tensorflow as tf

    def data():
        return tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: y[0] < 99).batch(16)

    build = builder([0.01, 1e9, 0.02])
    for _ in range(2):
        tuner = make(build)
        tuner.search(data(), epochs=2, validation_data=data(), verbose=0)
    runs = results.read(tuner.folder).runs
    assert (len(trained), len(set(map(id, trained))), runs[1].status) == (3, 1, "diverged")
    expected = by_stock_fit(build, runs[2], 10, data(), epochs=2, validation_data=data(), verbose=0)
    np.testing.assert_allclose(runs[2].curves["val_loss"], expected["val_loss"], rtol=1e-5)


def test_a_hypermodel_with_its_own_fit(make):
    class Own(keras_tuner.HyperModel):
        def build(self, hp):
            return network(keras_demon.DemonSGD(0.01))

        def fit(self, hp, model, *data, **fit):
            model.fit(*data, batch_size=hp.Choice("batch", [16, 32]), verbose=0, **fit)
            return {"horizon": model.optimizer.total_steps}

    tuner = make(Own(), objective=keras_tuner.Objective("horizon", "min"))
    tuner.search(X, Y, epochs=2, verbose=0)
    assert [trial.score for trial in tuner.oracle.get_best_trials(5)] == [6, 10]
    assert tuner.get_best_models()[0].built


def test_models_without_an_input_layer(make, trained):
    def build(hp):
        model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(1)])
        model.compile(tuning.demon_space(hp, learning_rate=[1e-3, 1e-2], momentum=0.9), "mse")
        return model

    tuner = make(build)
    tuner.search(X, Y, **FIT)
    loss = tuner.get_best_models()[0].evaluate(X[64:], Y[64:], verbose=0)
    assert loss == pytest.approx(tuner.oracle.get_best_trials()[0].score, rel=1e-5)
    assert trained[0] is trained[1]


def test_a_base_made_outside_build_is_not_written_over(make, trained):
    bases = [keras.layers.Dense(4, trainable=False, name="base") for _ in range(2)]
    for base in bases:
        base.build((None, 4))
    before = [base.get_weights()[0] for base in bases]
    make(lambda hp: network(keras_demon.DemonSGD(), bases[hp.Choice("base", [0, 1])])).search(
        X, Y, **FIT
    )
    np.testing.assert_array_equal([base.get_weights()[0] for base in bases], before)
    assert trained[0] is not trained[1]


@pytest.mark.backend("tensorflow", "jax")
def test_a_variable_outside_the_model_may_be_tuned(make):
    def build(hp):
        weight = keras.Variable(hp.Choice("weight", [1.0, 3.0]), trainable=False)
        model = network("sgd")
        model.compile(keras.optimizers.SGD(0.0), lambda y, out: weight * (y - out) ** 2)
        return model

    tuner = make(build)
    tuner.search(X, Y, **FIT)
    low, high = (trial.score for trial in tuner.oracle.get_best_trials(2))
    assert high == pytest.approx(3 * low)


@pytest.mark.parametrize("source", ["keras", "tensorflow"])
def test_random_numbers_from_outside_a_seed_generator_repeat(make, source):
    import tensorflow as tf

    def from_keras(hp):
        noise = keras.layers.Lambda(lambda x: x + keras.random.normal((4,)), output_shape=(4,))
        return network(keras_demon.DemonSGD(0.01 + 0 * hp.Int("copy", 0, 1)), noise)

    def from_tensorflow(hp):
        dense = keras.layers.Dense(
            4, kernel_initializer=lambda shape, dtype: tf.random.normal(shape)
        )
        return network(keras_demon.DemonSGD(0.01 + 0 * hp.Int("copy", 0, 1)), dense)

    tuner = make(from_keras if source == "keras" else from_tensorflow)
    tuner.search(X, Y, **FIT)
    one, other = results.read(tuner.folder).runs
    assert one.curves == other.curves


def test_programs_past_the_xla_ration_are_still_shared(make, trained, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_XLA_UPDATES", 0)
    make(builder([0.01, 0.02])).search(X, Y, **FIT)
    assert trained[0] is trained[1]
    assert (trained[1].optimizer.jit_compile, trained[1].optimizer.total_steps) == (False, 8)


@pytest.mark.every_backend
def test_keras_own_fit_shares_a_program_too(make, trained):
    build, fit = builder([0.01, 0.03]), FIT | {"shuffle": False, "validation_freq": 1}
    tuner = make(build)
    tuner.search(X, Y, **fit)
    second = results.read(tuner.folder).runs[1]
    assert trained[0] is trained[1]
    expected = by_stock_fit(build, second, 8, X, Y, **fit)["val_loss"]
    np.testing.assert_allclose(second.curves["val_loss"], expected, rtol=1e-5)


def test_hyperband_retrains_a_promoted_trial_with_a_complete_decay(make, monkeypatch):
    ends, train = [], Loop.train

    def spy(loop, epochs, *arguments, **keywords):
        start = int(loop.model.optimizer.iterations)
        yield from train(loop, epochs, *arguments, **keywords)
        ends.append(
            (epochs, start, int(loop.model.optimizer.iterations), loop.model.optimizer.total_steps)
        )

    monkeypatch.setattr(Loop, "train", spy)
    oracle = keras_tuner.oracles.HyperbandOracle("val_loss", max_epochs=3, seed=1)
    tuner = make(builder([1e9, 1e-4, 1e-3, 3e-3, 1e-2, 2e-2]), oracle=oracle)
    tuner.search(X, Y, **FIT)
    assert any("tuner/trial_id" in trial.hyperparameters.values for trial in oracle.trials.values())
    assert {end for end in ends if end[2] == end[3]} == {(1, 0, 4, 4), (3, 0, 12, 12)}


@pytest.mark.parametrize("oracle", [None, "random", "bayesian"])
def test_a_sampling_search_can_be_lengthened(make, trained, oracle):
    def build(hp):
        return network(keras_demon.DemonSGD(hp.Float("rate", 1e-3, 1e3, sampling="log")))

    for count in (3, 5):
        tuner = make(build, oracle=oracle, max_trials=count)
        tuner.search(X, Y, **FIT)
    assert len(tuner.oracle.trials) == 5
    assert len(trained) == len(results.read(tuner.folder).runs) >= 4


def test_mistakes_are_named(make):
    with pytest.raises(UsageError, match="needs validation_data"):
        make(builder([0.1])).search(X, Y)
    with pytest.raises(UsageError, match="Did you mean 'val_mae'"):
        make(builder([0.1]), objective=keras_tuner.Objective("val_maee", "min")).search(X, Y, **FIT)
    with pytest.raises(TypeError, match="epoch"):
        make(builder([0.1])).search(X, Y, epoch=3)
    with pytest.raises(UsageError, match="one length"):
        make(builder([0.1])).search(X, Y[1:], **FIT)
    with pytest.raises(RuntimeError, match="3 trials in a row"):
        make(builder([0.1, 0.2, 0.3, 0.4])).search(X[:, :3], Y, **FIT)


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("search/runs/*.json")}


def test_a_killed_search_resumes_as_chief_and_worker(spawn, free_port, tmp_path, monkeypatch):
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
    assert tuner.ended == 0
    assert len(files(tmp_path)) == 6
    assert {(run.settings.get("rate"), run.settings["learning_rate"]) for run in runs} == {
        (rate, learning_rate) for rate in (None, 0.1, 0.4) for learning_rate in (0.01, 0.1)
    }
    assert math.isfinite(tuner.get_best_models()[0].evaluate(script["X"], script["Y"], verbose=0))
