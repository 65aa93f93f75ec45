"""Time to a tuned model: our climb beside keras-tuner's Bayesian search and Hyperband, and Optuna.

The peers tune stock AdamW with warm-up and cosine, and may train as much as 20 full runs do. The
target is the median of their final scores. Each search has a new process, and one core.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import keras
import keras_tuner
import typer

import tuning
from benchmarks import tasks
from benchmarks.steps import DECAY, DataDir, cosine
from benchmarks.timing import print_table
from tuning.oracles.climb import SHARE

app = typer.Typer(help=__doc__)

TASKS, SEARCHES = ("convnet", "transformer", "tabular"), 3
EPOCHS, FULL_RUNS, FRESH_SEEDS = 9, 20, 10
# Rate, 1 - momentum and decay, each on a log scale.
SPACE = {"learning_rate": (1e-4, 1e-1), "forgetting": (0.02, 0.3), "decay": (1e-4, 1.0)}

History: TypeAlias = list[tuple[float, float]]


class Search:
    """One search of one task. Its `history` has the seconds and the score of each trial."""

    def __init__(self, name: str, data_dir: Path | None, seed: int, folder: str) -> None:
        self.task, self.seed, self.folder = tasks.REPORTED[name](data_dir), seed, folder
        self.steps = self.task.steps // 2 // EPOCHS  # In an epoch.
        x, y = self.task.batches(self.steps * EPOCHS, seed)
        self.fit = {"x": x, "y": y, "batch_size": self.task.batch_size, "verbose": 0}
        self.fit |= {"epochs": EPOCHS, "steps_per_epoch": self.steps, "validation_batch_size": 500}
        self.fit["validation_data"] = tuple(x[: len(x) // 2] for x in self.task.validation)
        self.history: History = []
        self.epochs, self.began = 0.0, time.perf_counter()

    def record(self, score: float | None, epochs: float) -> bool:
        """Returns whether there is any budget left."""
        score = score if score is not None and math.isfinite(score) else math.inf
        self.history.append((time.perf_counter() - self.began, score))
        self.epochs += epochs
        return self.epochs < FULL_RUNS * EPOCHS

    def adamw(self, values: dict[str, float], epochs: int = EPOCHS) -> keras.Model:
        rate = cosine(values["learning_rate"], self.steps * epochs)
        optimizer = keras.optimizers.AdamW(rate, values["decay"], 1 - values["forgetting"])
        return self.task.model(optimizer, steps_per_execution=self.steps)

    def build_adamw(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        defaults = {"learning_rate": 3e-3, "forgetting": 0.1, "decay": DECAY}
        values = {
            name: hp.Float(name, *ends, sampling="log", default=defaults[name])
            for name, ends in SPACE.items()
        }
        return self.adamw(values, _epochs_of(hp))

    def build_demon(self, hp: keras_tuner.HyperParameters, **space: Any) -> keras.Model:
        return self.task.model(
            tuning.demon_space(hp, "demon-soap", weight_decay=10 * DECAY, **space)
        )

    def run(self, kind: Any, build: Callable[..., keras.Model], **options: Any) -> Any:
        search = self

        class Spent(Exception):
            pass

        class Recorded(kind):
            def on_trial_end(self, trial: Any) -> None:
                super().on_trial_end(trial)
                hp = trial.hyperparameters
                if not search.record(trial.score, _epochs_of(hp) * hp.values.get(SHARE, 1)):
                    raise Spent

        folder = tempfile.mkdtemp(dir=self.folder)
        tuner = Recorded(
            build, objective="val_loss", seed=self.seed + 1, directory=folder, **options
        )
        with contextlib.suppress(Spent):
            tuner.search(**self.fit)
        return tuner


def _epochs_of(hp: keras_tuner.HyperParameters) -> int:
    """Hyperband's trials are shorter, and each gets a whole schedule."""
    return int(hp.values.get("tuner/epochs", EPOCHS) - hp.values.get("tuner/initial_epoch", 0))


def _optuna(search: Search) -> None:
    import optuna

    def objective(trial: Any) -> float:
        model = search.adamw({x: trial.suggest_float(x, *SPACE[x], log=True) for x in SPACE})

        def report(epoch: int, logs: dict[str, float]) -> None:
            trial.report(logs["val_loss"], epoch)
            model.stop_training = trial.should_prune()

        reporter = keras.callbacks.LambdaCallback(on_epoch_end=report)
        scores = model.fit(**search.fit, callbacks=[reporter]).history["val_loss"]
        if not search.record(min(scores), len(scores)):
            trial.study.stop()
        if len(scores) < EPOCHS:
            raise optuna.TrialPruned
        return float(min(scores))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=search.seed)
    optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner()).optimize(objective)


PEERS: dict[str, Callable[[Search], Any]] = {
    "Bayesian": lambda x: x.run(keras_tuner.BayesianOptimization, x.build_adamw, max_trials=99),
    "Hyperband": lambda x: x.run(
        keras_tuner.Hyperband, x.build_adamw, max_epochs=EPOCHS, hyperband_iterations=99
    ),
    "Optuna": _optuna,
}
OURS: dict[str, Callable[[Search], Any]] = {
    "Climb, Demon SOAP": lambda x: x.run(tuning.Tuner, x.build_demon, oracle="climb"),
    "Climb, AdamW": lambda x: x.run(tuning.Tuner, x.build_adamw, oracle="climb"),
}


def _search(name: str, method: str, seed: int, data_dir: Path | None) -> History:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        keras.utils.set_random_seed(seed)
        search = Search(name, data_dir, seed, folder)
        (PEERS | OURS)[method](search)
    return search.history


@app.command()
def race(names: list[str], data_dir: DataDir = None, out: Path = Path("runs/tuned.jsonl")) -> None:
    """On the given tasks, one search on each core at a time. Those in `out` are not run again."""
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch()
    done = {tuple(key): x for key, x in map(json.loads, out.read_text().splitlines())}
    todo = [x for x in itertools.product(names, PEERS | OURS, range(SEARCHES)) if x not in done]

    def work(core: int) -> None:
        os.sched_setaffinity(0, {core})  # This thread's, which its children inherit.
        while todo:
            key = todo.pop()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                done[key] = pool.apply(_search, (*key, data_dir))
            with out.open("a") as file:
                print(json.dumps([key, done[key]]), file=file)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, os.sched_getaffinity(0)))
    seconds = [
        _show_race(name, {x: [done[name, x, i] for i in range(SEARCHES)] for x in PEERS | OURS})
        for name in names
    ]
    rows = []
    for method in OURS:
        ratios = [min(each[peer] for peer in PEERS) / each[method] for each in seconds]
        rows.append([method, *ratios, math.prod(ratios) ** (1 / len(ratios))])
    print_table("The fastest peer's seconds over ours", ["", *names, "geometric mean"], rows)


def _show_race(name: str, histories: dict[str, list[History]]) -> dict[str, float]:
    """Returns each method's median seconds to the target."""
    finals = {x: [min(s for _, s in each) for each in own] for x, own in histories.items()}
    target = statistics.median(itertools.chain(*map(finals.__getitem__, PEERS)))
    seconds = {
        method: statistics.median(_seconds_to(target, each) for each in own)
        for method, own in histories.items()
    }
    rows = [
        [
            method,
            seconds[method],
            statistics.median(each[-1][0] for each in own),
            f"{statistics.median(finals[method]):.4g} ({min(finals[method]):.4g} at best)",
        ]
        for method, own in histories.items()
    ]
    header = ["", "Seconds to the target", "Seconds in all", "Final score"]
    print_table(f"{name}: the target is {target:.4g}", header, rows)
    return seconds


def _seconds_to(target: float, history: History) -> float:
    return next((seconds for seconds, score in history if score <= target), math.inf)


@app.command()
def grid(data_dir: DataDir = None) -> None:
    """The climb beside a whole 5 x 3 grid, and from a ladder that lies far below the best rate."""
    rows = []
    for name in TASKS:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            rows += _beside_grid(name, Search(name, data_dir, 0, folder))
    print_table("The climb", ["", "", "Best", "Full runs", "Score on fresh seeds"], rows)


def _beside_grid(name: str, search: Search) -> list[list[Any]]:
    far = functools.partial(search.build_demon, learning_rate=[1e-6, 3e-6, 1e-5])
    ways: dict[str, Any] = dict.fromkeys(("grid", "climb"), search.build_demon)
    ways["climb from afar"] = far
    rows = []
    for way, build in ways.items():
        search.epochs = 0
        best = search.run(tuning.Tuner, build, oracle=way.split()[0]).get_best_hyperparameters()[0]
        cost, settings = search.epochs / EPOCHS, {x: best[x] for x in ("learning_rate", "momentum")}
        fixed = functools.partial(search.build_demon, **settings)
        runs = search.run(tuning.Tuner, fixed, executions_per_trial=FRESH_SEEDS + 1).results().runs
        scores = [run.validation for run in runs if run.seed]
        spread = f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}"
        rows.append([name, way, ", ".join(map(str, settings.values())), cost, spread])
    return rows


if __name__ == "__main__":
    app()
