"""A trial's score is that of the model that `get_best_models` returns."""

import keras
import keras_tuner
import numpy as np
import pytest
from keras import callbacks, layers
from sklearn import model_selection

import keras_demon
from tests.tuning.support import (
    BACKEND,
    FIT,
    HELD_OUT,
    X,
    Y,
    best_score,
    builder,
    network,
    runs_of,
)
from tuning.errors import UsageError

pytestmark = pytest.mark.every_backend


def spoil():
    """Training goes uphill after the second epoch."""
    return callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 2 else -0.02)


def averaged(hp):
    return network(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9))


def plain(hp):
    return network(keras.optimizers.SGD(0.05))


def loss_of(model, data=HELD_OUT):
    return model.evaluate(*data, verbose=0, return_dict=True)["loss"]


@pytest.mark.parametrize(
    ("build", "fit"),
    [
        (plain, {"callbacks": [spoil(), callbacks.EarlyStopping(restore_best_weights=True)]}),
        (plain, {"validation_freq": 2}),
        (averaged, {}),
        (averaged, {"callbacks": [callbacks.SwapEMAWeights()]}),
    ],
    ids=["restored", "last epoch not validated", "moving average", "swapped average"],
)
def test_whatever_callbacks_and_arguments_did(make, build, fit):
    make(build).search(X, Y, **FIT | {"epochs": 3} | fit)
    later = make(build)
    assert loss_of(later.get_best_models()[0]) == pytest.approx(best_score(later), rel=1e-5)


def test_the_last_epoch_is_scored_and_divergence_ends_only_its_trial(make, capsys):
    def build(hp):
        return network(keras.optimizers.SGD(hp.Choice("rate", [1e9, 1e8, 1e7, 1e6, 0.02, 0.001])))

    uphill = callbacks.LearningRateScheduler(lambda epoch, rate: rate * (-1 if epoch else 1))
    tuner = make(build)
    tuner.search(X, Y, **FIT | {"verbose": 1}, callbacks=[uphill])
    runs = runs_of(tuner)
    assert [run.status for run in runs] == ["diverged"] * 4 + ["completed"] * 2
    assert runs[4].validation == runs[4].curves["val_loss"][-1] > runs[4].curves["val_loss"][0]
    assert len(tuner.get_best_hyperparameters(9)) == 2
    assert capsys.readouterr().out.count("diverged") == 4


def hypermodel(build, fit):
    return type("Own", (keras_tuner.HyperModel,), {"build": staticmethod(build), "fit": fit})()


def test_code_that_returns_its_best_epoch_gets_that_epochs_weights(make):
    def fit(self, hp, model, *data, **fit):
        return min(model.fit(*data, **fit).history["val_loss"])

    tuner = make(hypermodel(plain, fit))
    tuner.search(X, Y, **FIT | {"epochs": 3}, callbacks=[spoil()])
    assert best_score(tuner) == runs_of(tuner)[0].curves["val_loss"][1]
    assert loss_of(tuner.get_best_models()[0]) == pytest.approx(best_score(tuner), rel=1e-5)


def test_a_loop_of_ones_own_reports_through_the_callbacks(make):
    def fit(self, hp, model, x, y, callbacks=None, **_):
        losses = []
        for epoch, rate in enumerate([0.1, 0.1, -0.1]):
            model.optimizer.learning_rate = rate
            model.train_on_batch(x, y)
            losses.append(loss_of(model))
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_end(epoch, logs={"mine": losses[-1]})
        return min(losses)

    tuner = make(hypermodel(plain, fit), keras_tuner.Objective("mine", "min"))
    tuner.search(X, Y)
    assert np.argmin(runs_of(tuner)[0].curves["mine"]) == 1
    assert loss_of(tuner.get_best_models()[0]) == pytest.approx(best_score(tuner), rel=1e-5)


class Centre(layers.Layer):
    centre, scale = None, 1.0

    def adapt(self, x):
        self.centre, self.scale = x.mean(axis=0), float(x.std())

    def call(self, x):
        return (x - (0 if self.centre is None else self.centre)) / self.scale


ADAPTED = {
    "Normalization": (layers.Normalization, 50 * X + 100),
    "a user's attributes": (Centre, 50 * X + 100),
}
if BACKEND == "tensorflow":
    WORDS = np.array([f"{'low' if y < 0 else 'high'} word{i % 7}" for i, y in enumerate(Y)], object)
    ADAPTED |= {
        "Discretization": (lambda: layers.Discretization(num_bins=4, output_mode="multi_hot"), X),
        "TextVectorization": (lambda: layers.TextVectorization(output_mode="multi_hot"), WORDS),
    }


@pytest.mark.parametrize("kind", ADAPTED)
def test_whatever_state_a_layer_took_on(make, kind):
    layer, x = ADAPTED[kind]

    def build(hp):
        model = keras.Sequential([layer(), layers.Dense(1)])
        model.compile(keras_demon.DemonSGD(0.02), "mse")
        return model

    def fit(self, hp, model, x, y, **fit):
        model.layers[0].adapt(x)
        return model.fit(x, y, **fit)

    make(hypermodel(build, fit)).search(x, Y, **FIT)
    later = make(hypermodel(build, fit))
    loss = loss_of(later.get_best_models()[0], (x[64:], Y[64:]))
    assert loss == pytest.approx(best_score(later), rel=1e-5)


def test_a_model_that_is_built_by_its_first_batch(make):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.attend, self.last = layers.MultiHeadAttention(1, 2), layers.GRU(1)
            self.noise = layers.Dropout(0.5)

        def call(self, x):
            return self.last(self.attend(x["a"][..., None], self.noise(x["b"])[..., None]))

    def build(hp):
        model = Own()
        model.compile("adam", "mse")
        return model

    tuner = make(build)
    tuner.search({"a": X, "b": X[:, :2]}, Y, **FIT)
    loss = loss_of(tuner.get_best_models()[0], ({"a": X[64:], "b": X[64:, :2]}, Y[64:]))
    assert loss == pytest.approx(best_score(tuner), rel=1e-5)


def test_code_that_chokes_on_a_diverged_model_has_diverged(make):
    def fit(self, hp, model, *data, **fit):
        model.fit(*data, **fit)
        return float(np.asarray_chkfinite(model.get_weights()[0]).std())

    tuner = make(hypermodel(builder([1e30, 0.01]), fit))
    tuner.search(X, Y, **FIT)
    assert [run.status for run in runs_of(tuner)] == ["diverged", "completed"]


def test_each_optimizer_made_in_a_trial_gets_its_own_horizon(make):
    def fit(self, hp, model, x, y):
        horizons = {}
        for name, epochs in (("first", 2), ("second", 3)):
            model.fit(x, y, hp.Choice("batch", [16, 40]), epochs)
            horizons |= {name: model.optimizer.total_steps, "momentum": model.optimizer.momentum}
            model.compile(keras_demon.DemonSGD(0.001), "mse")
        return horizons

    def build(hp):
        return network(keras_demon.DemonSGD(0.01, total_steps=999))

    tuner = make(
        hypermodel(build, lambda *a, callbacks: fit(*a)), keras_tuner.Objective("first", "min")
    )
    tuner.search(X, Y)
    assert [run.scores for run in runs_of(tuner)] == [
        {"first": 10, "second": 15, "momentum": 0},
        {"first": 4, "second": 6, "momentum": 0},
    ]


def test_folds_give_the_mean_of_plain_fits_on_scikit_learns_rows(make, compiled):
    classes = (Y[:, 0] > 1).astype("int64")
    fit = {"epochs": 2, "batch_size": 10, "shuffle": False, "verbose": 0}
    tuner = make(plain, folds=4, seed=3)
    tuner.search(X, classes, **fit)
    losses = []
    for rows, held in model_selection.StratifiedKFold(4, shuffle=True, random_state=3).split(
        X, classes
    ):
        keras.utils.set_random_seed(3)
        model = plain(None)
        model.fit(X[rows], classes[rows], **fit)
        losses.append(loss_of(model, (X[held], classes[held])))
    assert [(run.fold, run.validation) for run in runs_of(tuner)] == [
        (fold, pytest.approx(loss, rel=1e-4)) for fold, loss in enumerate(losses)
    ]
    assert (best_score(tuner), len(compiled) <= 2) == (
        pytest.approx(np.mean(losses), rel=1e-4),
        True,
    )
    assert "fold" in (tuner.folder / "trials.csv").read_text()


@pytest.mark.backend("torch")
def test_folds_take_a_splitter_and_name_mistakes(make):
    tuner = make(plain, folds=model_selection.TimeSeriesSplit(3))
    tuner.search(x=X, y=Y, batch_size=20, verbose=0)
    assert [run.steps for run in runs_of(tuner)] == [1, 2, 3]
    with pytest.raises(UsageError, match="neither validation_data"):
        make(plain, folds=2).search(X, Y, **FIT)
    with pytest.raises(UsageError, match="needs arrays"):
        make(plain, folds=2).search(each for each in [(X, Y)])
    with pytest.raises(UsageError, match="at least 2"):
        make(plain, folds=1)
