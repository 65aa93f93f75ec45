"""A used folder gives what a fresh one gives, and trains only what it must."""

import itertools
import random
import shutil

import keras
import keras_tuner
import numpy as np
import pytest
from keras import callbacks

import keras_demon
from tests.tuning.support import (
    BACKEND,
    FIT,
    HELD_OUT,
    Batches,
    X,
    Y,
    best_score,
    builder,
    dataset,
    forever,
    loader,
    network,
    runs_of,
)
from tuning.engine import callbacks as known

pytestmark = [pytest.mark.every_backend, pytest.mark.filterwarnings("ignore:Training stopped")]


class SetRate(callbacks.Callback):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.rate


class Script(keras_tuner.HyperModel):
    """A search with a dial on each of its parts."""

    def __init__(self, dials):
        super().__init__()
        self.dials = dials
        if dials["code"]:
            self.fit = self.own_fit

    def build(self, hp):
        dials = self.dials
        base = keras.layers.Dense(4, use_bias=False, trainable=False)
        base.build((None, 4))
        base.set_weights([dials["pretrained"] * np.eye(4)])
        scale = keras.layers.Lambda(lambda x: x * dials["closure"])
        optimizer = keras_demon.DemonSGD(0.02, dials["momentum"], use_ema=dials["ema"])
        return network(optimizer, base, scale, loss=keras.losses.Huber(dials["loss"]))

    def own_fit(self, hp, model, **fit):
        code = self.dials["code"]
        history = model.fit(**fit | ({"epochs": 1} if code == "shorter" else {}))
        if code == "again":
            return model.fit(**fit)
        if code == "shrinks":
            model.set_weights([weight / 2 for weight in model.get_weights()])
        figure = {"evaluates": 0, "evaluates mae": 1}.get(code)
        return history if figure is None else model.evaluate(*HELD_OUT, verbose=0)[figure]

    def search(self, make, name):
        dials = self.dials
        x, y = X[:64], Y[:64] * dials["targets"]
        data = {
            "arrays": lambda: {"x": x, "y": y, "batch_size": dials["batch"]},
            "weighted": lambda: {"x": x, "y": y, "sample_weight": abs(y[:, 0]) * dials["batch"]},
            "tf.data": lambda: {"x": dataset(x, y).batch(dials["batch"])},
            "PyDataset": lambda: {"x": Batches(x, y, dials["batch"])},
            "generator": lambda: {"x": forever(x, y), "steps_per_epoch": dials["batch"] // 8},
        }[dials["feed"]]()
        callback = {
            None: list,
            "own": lambda: [SetRate(dials["callback rate"])],
            "scheduler": lambda: [
                callbacks.LearningRateScheduler(lambda _: dials["callback rate"])
            ],
            "plateau": lambda: [
                callbacks.ReduceLROnPlateau("loss", dials["callback rate"], 0, min_delta=9)
            ],
        }[dials["callback"]]()
        validation = HELD_OUT[0], HELD_OUT[1] + dials["validation"]
        tuner = make(self, dials["objective"], project_name=name, seed=dials["seed"])
        tuner.search(
            **data,
            epochs=dials["epochs"],
            shuffle=dials["shuffle"],
            validation_data=validation,
            callbacks=callback,
            verbose=0,
        )
        return best_score(tuner), tuner.get_best_models()[0].get_weights()


DIALS = {
    "targets": [1, 2],
    "validation": [0, 1],
    "feed": ["arrays", "weighted", "tf.data", "PyDataset", "generator"],
    "batch": [16, 32],
    "shuffle": [False, True],
    "epochs": [3, 4],
    "pretrained": [1.0, 0.5],
    "closure": [1.0, 0.5],
    "loss": [1.0, 0.3],
    "momentum": [0.9, 0.5],
    "ema": [False, True],
    "callback": [None, "own", "scheduler", "plateau"],
    "callback rate": [0.01, 0.05],
    "code": [None, "history", "shorter", "again", "shrinks", "evaluates", "evaluates mae"],
    "objective": ["val_loss", "val_mae"],
    "seed": [0, 1],
}
QUICK = 2 if BACKEND == "torch" else 1
ROUNDS = [pytest.param(i, marks=[pytest.mark.slow] * (i >= QUICK)) for i in range(16)]


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.long("tensorflow")
def test_after_any_one_change_a_used_folder_gives_what_a_fresh_one_gives(make, round):
    """A walk of one change at a time. Four rounds turn each dial once."""
    draw = random.Random(f"{BACKEND} {round}")
    dials = {name: draw.choice(values[: 2 + round]) for name, values in DIALS.items()}
    Script(dials).search(make, "used")
    for name in random.Random(f"{BACKEND} {round // 4}").sample(list(DIALS), 16)[round % 4 :: 4]:
        dials = dials | {name: draw.choice([x for x in DIALS[name] if x != dials[name]])}
        used, fresh = (Script(dials).search(make, folder) for folder in ("used", name))
        assert used[0] == pytest.approx(fresh[0], rel=1e-5), (name, dials)
        for ours, theirs in zip(used[1], fresh[1], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6, err_msg=f"{name} {dials}")


@pytest.mark.backend("torch")  # The engine's judgement is the same everywhere, and quickest here.
@pytest.mark.parametrize(("first", "then"), itertools.permutations(DIALS["code"][1:], 2))
def test_a_change_of_the_code_around_fit_is_seen(make, first, then):
    dials = {name: values[0] for name, values in DIALS.items()}
    Script(dials | {"code": first}).search(make, "used")
    used, fresh = (Script(dials | {"code": then}).search(make, x) for x in ("used", "fresh"))
    assert used[0] == pytest.approx(fresh[0], rel=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"callback": "scheduler"},
        {"feed": "tf.data", "callback": "plateau", "code": "history"},
        {"feed": "PyDataset", "code": "evaluates", "ema": True},
    ],
    ids=str,
)
def test_the_same_script_again_trains_nothing(make, trained, capsys, change):
    dials = {name: values[0] for name, values in DIALS.items()} | change
    first, again = (Script(dials).search(make, "p")[0] for _ in range(2))
    assert (len(trained), again, capsys.readouterr().err) == (1, first, "")


@pytest.mark.parametrize("kind", known.STEERING, ids=lambda kind: kind.__name__)
def test_a_known_callback_keeps_each_argument_under_its_own_name(kind):
    import inspect

    given = (lambda epoch: 0.1,) if kind is callbacks.LearningRateScheduler else ()
    names = set(inspect.signature(kind).parameters) - {
        "verbose",
        "optimizers",
        "schedule",
        "kwargs",
    }
    assert known.arguments(kind(*given)).keys() == names


def test_extending_trains_only_what_is_new(make, trained):
    def search(rates):
        trained.clear()
        tuner = make(builder(rates))
        tuner.search(X, Y, **FIT)
        return tuner

    assert search([1e-4, 1e-2]).edges() == {"learning_rate": "highest"}
    assert (search([1e-5, 1e-4, 1e-2, 1e30]).edges(), len(trained)) == ({}, 2)
    assert (len(runs_of(search([1e-2, 1e30]))), trained) == (2, [])


@pytest.mark.backend("torch")
def test_a_space_declared_in_fit_may_change(make, trained):
    def search(sizes):
        class Own(keras_tuner.HyperModel):
            def build(self, hp):
                return network("sgd")

            def fit(self, hp, model, **fit):
                return model.fit(**fit, batch_size=hp.Choice("batch", sizes))

        tuner = make(Own())
        tuner.search(x=X, y=Y, validation_data=HELD_OUT, verbose=0)
        return [run.settings["batch"] for run in runs_of(tuner)]

    assert search([16, 32]) == search([16, 32]) == [16, 32]
    assert (search([16, 64]), len(trained)) == ([16, 64], 3)


def shuffled():
    if BACKEND == "torch":
        return loader(shuffle=True)
    import tensorflow as tf

    return dataset().shuffle(64).map(lambda x, y: (x + tf.random.normal([4]) / 99, y)).batch(16)


def test_without_evidence_an_interrupted_search_resumes_and_a_finished_one_trains_anew(
    make, trained, interrupt, tmp_path, capsys
):
    def search(name, **options):
        trained.clear()
        tuner = make(builder([0.01, 0.02]), project_name=name, **options)
        tuner.search(shuffled(), epochs=3, validation_data=HELD_OUT, verbose=0)
        return [each.steps_taken for each in trained], capsys.readouterr().err.splitlines()

    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        search("p")
    shutil.move(tmp_path / "p", tmp_path / "moved")
    steps, (line,) = search("moved")
    assert (steps, line.startswith("Resuming"), "the training data." in line) == ([8], True, True)
    files = {path: path.read_bytes() for path in tmp_path.glob("moved/*/*.[jn][sp][oz]*")}
    assert search("moved", resume=True)[0] == []
    steps, (line,) = search("moved")
    assert (steps, line.startswith("Training anew")) == ([12, 12], True)
    assert len(files) >= 4
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_run_resumes_to_the_unbroken_result_with_its_callbacks(make, trained, interrupt):
    def search(name):
        def build(hp):
            return network(keras_demon.DemonAdam(0.05), keras.layers.Dropout(0.2))

        steer = [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=99),
            callbacks.EarlyStopping(patience=5, min_delta=99, restore_best_weights=True),
        ]
        tuner = make(build, project_name=name)
        tuner.search(X, Y, **FIT | {"epochs": 9}, callbacks=steer)
        return runs_of(tuner)[0]

    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        search("broken")
    resumed, unbroken = search("broken"), search("unbroken")
    assert [each.steps_taken for each in trained] == [16, 8, 24]
    assert resumed.curves == unbroken.curves
    assert resumed.validation == unbroken.validation == unbroken.curves["val_loss"][0]
