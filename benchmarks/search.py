"""Searches beside a plain keras-tuner GridSearch script, on the same data and trials.

The plain script uses stock optimizers, with the `jit_compile` and `steps_per_execution` that were
fastest in a rehearsal, which is not timed. The commands below follow long searches.
"""

import contextlib
import functools
import gc
import io
import itertools
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np
import psutil
import typer

import keras_demon
import model_zoo
import tuning
from benchmarks import scripts
from benchmarks.timing import Ratio, print_ratios
from tuning import grids, results
from tuning.cli import tune

app = typer.Typer(help=__doc__)

RATE, MOMENTUM = 1e-3, 0.9
STEPS_AT = [[0.5, 0.75], [0.25, 0.5, 0.75], [0.33, 0.66], [0.1, 0.25, 0.5, 0.75]]
TABLE_6 = f"""
problem = "mnist-vae"
optimizer = "sgdm"
learning_rate = {RATE}
momentum = {MOMENTUM}
sweep = [
    {{ schedule = ["constant", {{ name = "plateau", patience = 5, factor = 0.1 }}] }},
    {{ schedule = {{ name = "step", at = {STEPS_AT}, factor = 0.1 }} }},
    {{ schedule = {{ name = "smooth", stairs = ["epochs", 10], factor = [0.01, 0.001] }} }},
    {{ optimizer = "demon-sgd", delay = [0.0, 0.5, 0.75] }},
]
"""
SHORT_RATES = [float(rate) for rate in np.geomspace(1e-3, 0.1, 10).round(5)]
SHORT_MOMENTA = [0.5, 0.8, 0.9, 0.95, 0.97]


def timed(search: Callable[[Path], Any]) -> float:
    keras.backend.clear_session()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        search(Path(folder))
        return time.perf_counter() - began


def plain_search(
    hypermodel: Any, fit: dict[str, Any], folder: Path, trials: int | None = None
) -> None:
    tuner = keras_tuner.GridSearch(hypermodel, "val_loss", trials, directory=folder)
    tuner.search(**fit, verbose=0)
    assert all(trial.status == "COMPLETED" for trial in tuner.oracle.trials.values())


def beside_plain(
    name: str,
    ours: Callable[[Path], Any],
    plain: Callable[[dict[str, Any], Path], None],
    rehearse: Callable[[dict[str, Any]], float],
) -> Ratio:
    jit = [False, True] if keras.backend.backend() == "tensorflow" else ["auto"]
    candidates = [{"jit_compile": j, "steps_per_execution": n} for j in jit for n in (1, 32)]
    best = min(candidates, key=rehearse)
    return Ratio(
        "Searches", name, "plain script", timed(functools.partial(plain, best)), timed(ours)
    )


def stock_optimizer(settings: dict[str, Any], epochs: int, steps: int) -> Any:
    """Keras has no momentum schedule, so plain momentum, which costs no more, stands for Demon."""
    schedule, schedules, rate = settings.get("schedule", {}), keras.optimizers.schedules, RATE
    if schedule.get("name") == "step":
        rates = [RATE * 0.1**drops for drops in range(len(schedule["at"]) + 1)]
        rate = schedules.PiecewiseConstantDecay(
            [at * epochs * steps for at in schedule["at"]], rates
        )
    elif schedule.get("name") == "smooth":
        stairs = epochs if schedule["stairs"] == "epochs" else schedule["stairs"]
        factor = schedule["factor"] ** (1 / stairs)
        rate = schedules.ExponentialDecay(RATE, epochs * steps / stairs, factor, staircase=True)
    return keras.optimizers.SGD(rate, MOMENTUM)


def grid(data_dir: Path | None, epochs: int = 5) -> Ratio:
    problem = model_zoo.get("mnist-vae")
    splits = problem.load(data_dir, holdout=True)
    steps = len(splits.train[0]) // problem.batch_size
    fit = dict(zip("xy", splits.train, strict=True), batch_size=problem.batch_size)
    fit["validation_data"] = splits.validation
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "table-6.toml").write_text(TABLE_6)
        table_6 = grids.read(Path(folder, "table-6.toml")).override(epochs, None)
    trials = [json.dumps(settings) for settings, _ in table_6.configurations()]

    class Plain(keras_tuner.HyperModel):
        def __init__(self, options: dict[str, Any]) -> None:
            super().__init__()
            self.options = {"jit_compile": "auto", **options}

        def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
            optimizer = stock_optimizer(json.loads(hp.Choice("trial", trials)), epochs, steps)
            return problem.build(optimizer, splits, **self.options)

        def fit(self, hp: Any, model: keras.Model, callbacks: list[Any], **fit: Any) -> Any:
            if "plateau" in hp["trial"]:
                callbacks.append(keras.callbacks.ReduceLROnPlateau(patience=5))
            return model.fit(callbacks=callbacks, **fit)

    def rehearse(options: dict[str, Any]) -> float:
        """A trial's time, from its first epoch and its second."""
        model = Plain(options).build(keras_tuner.HyperParameters())
        ends = [time.perf_counter()]
        mark = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append(time.perf_counter())
        )
        model.fit(**fit, epochs=2, callbacks=[mark], verbose=0)
        return float(np.diff(ends) @ [1, epochs - 1])

    def ours(folder: Path) -> None:
        found = tune.tune(table_6, folder, tune.Options(data_dir=data_dir))
        assert found and all(run.status == results.COMPLETED for run in found.runs)

    def plain(options: dict[str, Any], folder: Path) -> None:
        plain_search(Plain(options), fit | {"epochs": epochs}, folder)

    name = f"`tune`: Table 6's {len(trials)} schedules on mnist-vae, {epochs} epochs"
    return beside_plain(name, ours, plain, rehearse)


def small_model(optimizer: Any, **options: Any) -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((20,)), *hidden, keras.layers.Dense(5)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def small_fit(size: int = 2500) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 20)).astype("float32")
    y = (np.tanh(x @ rng.normal(size=(20, 5))) + rng.normal(size=(size, 5)) / 4).argmax(axis=1)
    return {"x": x, "y": y, "epochs": 3, "batch_size": 32, "validation_split": 0.2}


def short() -> Ratio:
    def plain(options: dict[str, Any], folder: Path, trials: int | None = None) -> None:
        def build(hp: keras_tuner.HyperParameters) -> keras.Model:
            rate, momentum = hp.Choice("rate", SHORT_RATES), hp.Choice("momentum", SHORT_MOMENTA)
            return small_model(keras.optimizers.SGD(rate, momentum), **options)

        plain_search(build, small_fit(), folder, trials)

    def ours(folder: Path) -> None:
        def build(hp: keras_tuner.HyperParameters) -> keras.Model:
            space = {"learning_rate": SHORT_RATES, "momentum": SHORT_MOMENTA}
            return small_model(tuning.demon_space(hp, "demon-sgd", **space))

        tuner = tuning.Tuner(build, directory=folder)
        tuner.search(**small_fit(), verbose=0)
        assert len(results.read(tuner.folder).runs) == 50

    def rehearse(options: dict[str, Any]) -> float:
        return timed(functools.partial(plain, options, trials=2))

    return beside_plain("`Tuner`: 50 trials of 189 steps", ours, plain, rehearse)


def script(name: str, data_dir: Path | None) -> Ratio:
    """One script under both tuners: only the class differs, and the stock one's best options."""
    data = scripts.fashion_mnist(data_dir)

    def search(kind: Any, options: dict[str, Any], folder: Path, trials: int | None = None) -> None:
        hypermodel, fit = scripts.KINDS[name](data, options, folder)
        tuner = kind(hypermodel, "val_loss", trials, directory=folder)
        tuner.search(**fit, epochs=scripts.EPOCHS, verbose=0)
        assert [x.status for x in tuner.oracle.trials.values()] == ["COMPLETED"] * (trials or 12)

    def ours(folder: Path) -> None:
        search(tuning.Tuner, {}, folder)

    plain = functools.partial(search, keras_tuner.GridSearch)

    def rehearse(options: dict[str, Any]) -> float:
        if name == scripts.EACH_BATCH and options["steps_per_execution"] > 1:
            return math.inf  # Its callback would miss most batches.
        return timed(functools.partial(plain, options, trials=1))

    return beside_plain(f"`Tuner`: 12 trials, {name}", ours, plain, rehearse)


def compare(data_dir: Path | None) -> Iterator[Ratio]:
    yield grid(data_dir)
    yield short()
    yield from (script(name, data_dir) for name in scripts.KINDS)


@app.command()
def only(names: list[str], data_dir: Path | None = None) -> None:
    """Some rows: table-6, short, or the first word of a kind of script."""
    rows: dict[str, Any] = {"table-6": functools.partial(grid, data_dir), "short": short}
    rows |= {x.split()[0]: functools.partial(script, x, data_dir) for x in scripts.KINDS}
    print_ratios([rows[name]() for name in names])


@app.command()
def memory(trials: int = 500, recompile: bool = False) -> None:
    """With `--recompile`, each trial also has its own dropout rate, and so its own program."""
    counter = itertools.count(1)

    class Watched(tuning.Tuner):
        def on_trial_end(self, trial: Any) -> None:
            super().on_trial_end(trial)
            if (count := next(counter)) % max(trials // 5, 1) == 0:
                gc.collect()
                print(f"after {count} trials: {psutil.Process().memory_info().rss / 2**20:.0f} MiB")

    def build(hp: keras_tuner.HyperParameters) -> keras.Model:
        share = hp.Int("trial", 1, trials) / (2 * trials)
        dropout = keras.layers.Dropout(share if recompile else 0.1)
        model = keras.Sequential(
            [keras.Input((20,)), keras.layers.Dense(64), dropout, keras.layers.Dense(1)]
        )
        model.compile(keras_demon.DemonSGD(share / 100), "mse")
        return model

    with tempfile.TemporaryDirectory() as folder:
        Watched(build, directory=folder).search(**small_fit(80), verbose=0)


@app.command()
def bookkeeping() -> None:
    """A whole search but the training: the oracle, its journal and a result file for each trial."""
    ends = []

    class Untrained(tuning.Tuner):
        def run_trial(self, trial: Any) -> dict[str, float]:
            ends.append(time.perf_counter())
            return {"val_loss": float(trial.hyperparameters["trial"])}

    with tempfile.TemporaryDirectory() as folder:
        Untrained(lambda hp: hp.Int("trial", 0, 5000), directory=folder).search(
            **small_fit(80), verbose=0
        )
    for index, gaps in enumerate(1e3 * np.diff(ends).reshape(5, -1), 1):
        print(f"thousand {index}: median {np.median(gaps):.2f} ms a trial, mean {gaps.mean():.2f}")


if __name__ == "__main__":
    app()
