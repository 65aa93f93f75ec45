"""`keras-demon demo`: Demon beside stock Keras optimizers, on an autoencoder of digits.

Every method gets the same five tries at its learning rate, and then five seeds at the best.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_demon
from tuning import display, report, results, storage
from tuning.errors import UsageError
from tuning.loop import Loop, Snapshot
from tuning.report import standings

NAME, EPOCHS, BATCH_SIZE, SEEDS = "digits-autoencoder", 30, 32, 5
_TRAIN, _VALIDATION = 1152, 320  # The other 325 of the 1,797 images are the test set.
_STEPS = EPOCHS * _TRAIN // BATCH_SIZE


class Contender(NamedTuple):
    settings: dict[str, Any]
    make: Callable[[float], Any]
    rates: tuple[float, ...]


def _cosine(rate: float) -> Any:
    return keras.optimizers.schedules.CosineDecay(rate, _STEPS)


_SGD_RATES, _ADAM_RATES = (1.0, 3.0, 10.0, 30.0, 100.0), (3e-3, 1e-2, 3e-2, 0.1, 0.3)
CONTENDERS = [
    Contender({"optimizer": "Keras SGDM"}, lambda x: keras.optimizers.SGD(x, 0.9), _SGD_RATES),
    Contender(
        {"optimizer": "Keras SGDM", "schedule": "cosine"},
        lambda rate: keras.optimizers.SGD(_cosine(rate), 0.9),
        _SGD_RATES,
    ),
    Contender(
        {"optimizer": "demon-sgd"},
        lambda x: keras_demon.DemonSGD(x, total_steps=_STEPS),
        _SGD_RATES,
    ),
    Contender({"optimizer": "Keras Adam"}, keras.optimizers.Adam, _ADAM_RATES),
    Contender(
        {"optimizer": "Keras Adam", "schedule": "cosine"},
        lambda rate: keras.optimizers.Adam(_cosine(rate)),
        _ADAM_RATES,
    ),
    Contender(
        {"optimizer": "demon-adam"},
        lambda rate: keras_demon.DemonAdam(rate, total_steps=_STEPS),
        (3e-4, 1e-3, 3e-3, 1e-2, 3e-2),
    ),
]


def _model(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    widths = [(64, "relu"), (8, None), (64, "relu"), (64, "sigmoid")]
    return keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(*x) for x in widths)])


def _runs(contender: Contender, rate: float, images: np.ndarray) -> Iterator[results.Run]:
    """One seed after another, on one compiled program."""
    parts = np.split(images, [_TRAIN, _TRAIN + _VALIDATION])
    model, optimizer = _model(0), contender.make(rate)
    description = keras.saving.serialize_keras_object(optimizer)
    model.compile(optimizer, "mse")
    loop = Loop(model, (parts[0], parts[0]), BATCH_SIZE)
    fresh = Snapshot.take(optimizer.variables)

    def measure() -> dict[str, float]:
        errors = 256 * (model.predict_on_batch(images) - images) ** 2  # In grey levels, 0 to 16.
        means = map(np.mean, np.split(errors, [_TRAIN, _TRAIN + _VALIDATION]))
        used = {"learning_rate": float(keras.ops.convert_to_numpy(optimizer.learning_rate))}
        used["momentum"] = getattr(optimizer, "momentum", None) or getattr(optimizer, "beta_1", 0)
        return dict(zip(("train", "validation", "test"), map(float, means), strict=True)) | used

    for seed in range(SEEDS):
        model.set_weights(_model(seed).get_weights())
        fresh.restore(optimizer.variables)
        *_, history = loop.train(EPOCHS, seed, measure=measure)
        last = {
            k: None if history.diverged else history.curves[k][-1] for k in ("validation", "test")
        }
        yield results.Run(
            status=results.DIVERGED if history.diverged else results.COMPLETED,
            validation=last["validation"],
            test=last["test"],
            metric="squared error per pixel",
            maximize=False,
            settings={"problem": NAME, "epochs": EPOCHS, **contender.settings}
            | {"learning_rate": rate, "momentum": 0.9},
            seed=seed,
            curves={name: list(curve) for name, curve in history.curves.items()},
            holdout=True,
            optimizer=description,
            inputs=NAME,
        )


def run(out: Path) -> None:
    if any(out.glob("[!.]*")) and not (
        (out / results.SEARCH).exists() and results.read(out).name == NAME
    ):
        raise UsageError(f"{out} holds other files. Choose another --out.")
    images = np.random.default_rng(0).permutation(load_digits().data.astype("float32") / 16)
    display.say(f"Tuning {len(CONTENDERS)} optimizers on scikit-learn's digits.")
    results.write_search(out, NAME, NAME, None)
    with display.progress() as bar:
        for contender in bar.track(CONTENDERS, description="demo"):
            streams = [_runs(contender, rate, images) for rate in contender.rates]
            tries = [next(stream) for stream in streams]
            best = int(np.argmin([each.validation or math.inf for each in tries]))
            for each in (*tries, *streams[best]):
                results.write_run(
                    results.run_path(out, storage.digest([each.settings, each.seed])), each
                )
    (contest,) = standings.contests(results.read(out))
    table = report.as_text(contest.table())
    display.say(f"Squared error per pixel after {EPOCHS} epochs; lower is better.")
    display.table(list(table.columns), table.to_numpy().tolist())
    display.say(f"Report: {report.write(out)}\nPlots and tables: {out / report.FILES}")
