"""Steps and seconds to the score that tuned AdamW, with warm-up and cosine, has after a full run.

Each method's rate is tuned at each budget, in factors of 2 on seed 0, with a whole schedule fitted
into that budget. Its score is then the mean of three other seeds. Scores are kept in a file, so an
interrupted benchmark goes on, and `table` can time the steps later, on an idle machine.
"""

import functools
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import keras
import numpy as np
import typer

import keras_demon
from benchmarks import tasks
from benchmarks.timing import print_table, race
from keras_demon.schedules import Linear, warmup

app = typer.Typer(help=__doc__)

DECAY, SEEDS = 0.01, (1, 2, 3)
RATES, LENGTHS = (1e-4, 3e-4, 1e-3, 3e-3), (1, 20)  # Of `rates`, with lengths in full runs.
BASELINE = "AdamW + cosine"
Maker = Callable[[float, int], Any]  # From a rate on AdamW's scale, and the number of steps.


def _rate(rung: int) -> float:
    return 0.008 * 2.0**rung


def cosine(rate: float, steps: int) -> Any:
    rise = steps // 20
    return keras.optimizers.schedules.CosineDecay(0.0, steps - rise, 0.0, "cosine", rate, rise)


def _decayed(kind: Any) -> Maker:
    return lambda rate, steps: kind(
        warmup(rate, then=Linear(rate)), weight_decay=DECAY, total_steps=steps
    )


def _demon(kind: Any, **options: Any) -> Maker:
    scale = 1 - options.get("beta_1", 0.9)
    return lambda rate, steps: kind(
        rate * scale, weight_decay=DECAY / scale, total_steps=steps, **options
    )


METHODS: dict[str, Maker] = {
    BASELINE: lambda rate, steps: keras.optimizers.AdamW(cosine(rate, steps), DECAY),
    "Demon SOAP": _demon(keras_demon.DemonSOAP),
    "Demon Muon": _demon(keras_demon.DemonMuon),
    "SOAP + linear": _decayed(keras_demon.SOAP),
    "Muon + linear": _decayed(keras_demon.Muon),
    "Keras's Muon + cosine": lambda rate, steps: keras.optimizers.Muon(
        cosine(rate, steps), weight_decay=DECAY, adam_weight_decay=DECAY
    ),
    "Schedule-Free AdamW": lambda rate, steps: keras_demon.ScheduleFreeAdamW(
        rate, weight_decay=DECAY, warmup_steps=steps // 20
    ),
}


class Trainer:
    """Scores runs of one task, each only once."""

    def __init__(self, name: str, data_dir: Path | None, folder: Path) -> None:
        self.task = (tasks.REPORTED | tasks.FOR_DEFAULTS)[name](data_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self._file, self._models = folder / f"{name}.jsonl", dict[Any, keras.Model]()
        self._file.touch()
        self._scores = dict(map(json.loads, self._file.read_text().splitlines()))

    def score(self, method: str, make: Maker, rate: float, steps: int, seed: int) -> float:
        key = f"{method}; rate {rate}; {steps} steps; seed {seed}"
        if key not in self._scores:
            model, task = self._model(make(rate, steps), seed), self.task
            # A full run's examples at a time, since a long run's would not fit in memory.
            for rows in np.array_split(task.rows(steps, seed), math.ceil(steps / task.steps)):
                model.fit(task.x[rows], task.y[rows], task.batch_size, shuffle=False, verbose=0)
            loss = model.evaluate(*task.validation, batch_size=500, verbose=0)
            self._scores[key] = loss if math.isfinite(loss) else math.inf
            with self._file.open("a") as file:
                print(json.dumps([key, self._scores[key]]), file=file)
        return float(self._scores[key])

    def _model(self, optimizer: Any, seed: int) -> keras.Model:
        """Our optimizers can keep a compiled program."""
        keras.utils.set_random_seed(seed)
        fresh = self.task.model(optimizer, steps_per_execution=10)
        if not isinstance(optimizer, keras_demon.Optimizer):
            return fresh
        model = self._models.setdefault(optimizer.signature(), fresh)
        if model is not fresh:
            model.optimizer.take_hyperparameters(optimizer)
            model.optimizer.reset()
            model.set_weights(fresh.get_weights())
        return model

    def tuned(self, method: str, make: Maker, steps: int, rung: int) -> tuple[int, float]:
        """The rung that beats both its neighbours, and its mean score on the fresh seeds."""

        def score(rung: int, seed: int = 0) -> float:
            return self.score(method, make, _rate(rung), steps, seed)

        for way in (1, -1):
            while score(rung + way) < score(rung):
                rung += way
        return rung, statistics.mean(score(rung, seed) for seed in SEEDS)

    def steps_to_target(self, method: str) -> float:
        """As a share of the full run. It is interpolated between budgets a factor of 2 apart."""
        full = self.task.steps
        rung, target = self.tuned(BASELINE, METHODS[BASELINE], full, 0)
        scores: dict[int, float] = {}
        halvings = 1
        while 0 <= halvings <= 3 and halvings not in scores:
            rung, scores[halvings] = self.tuned(method, METHODS[method], full >> halvings, rung)
            halvings += 1 if scores[halvings] <= target else -1
        reached = max((x for x, score in scores.items() if score <= target), default=None)
        if reached is None or reached + 1 not in scores:
            return math.inf if reached is None else 0.5**reached
        return float(
            0.5 ** np.interp(target, [scores[reached], scores[reached + 1]], [0, 1]) / 2**reached
        )


DataDir = Annotated[Path | None, typer.Option(help="As for `keras-demon train`.")]


@app.command()
def train(names: list[str], data_dir: DataDir = None, out: Path = Path("runs/steps")) -> None:
    """Find each method's steps on the given tasks."""
    for name in names:
        trainer = Trainer(name, data_dir, out)
        for method in list(METHODS)[1:]:
            print(f"{name}; {method}: {trainer.steps_to_target(method):.2f}", flush=True)


@app.command()
def table(data_dir: DataDir = None, out: Path = Path("runs/steps")) -> None:
    """AdamW's steps, seconds, and seconds with start-up, over each method's."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for name in tasks.REPORTED:
        trainer = Trainer(name, data_dir, out)
        costs, full = _costs(trainer.task), trainer.task.steps
        start, pace = costs.pop(BASELINE)
        print(f"{name}: AdamW starts in {start:.1f} s, and takes {pace * full:.1f} s", flush=True)
        for method, (own_start, own_pace) in costs.items():
            steps = trainer.steps_to_target(method) * full
            row = {
                "Steps": full / steps,
                "Seconds": full * pace / (steps * own_pace),
                "Seconds, with start-up": (start + full * pace) / (own_start + steps * own_pace),
            }
            for title, ratio in row.items():
                ratios.setdefault(title, {}).setdefault(method, []).append(ratio)
    for title, rows in ratios.items():
        cells = [
            [method, *(f"{x:.2f}" if x else "-" for x in (*row, math.prod(row) ** (1 / len(row))))]
            for method, row in rows.items()
        ]
        print_table(title, ["", *tasks.REPORTED, "geometric mean"], cells)


def _costs(task: tasks.Task) -> dict[str, tuple[float, float]]:
    """Seconds that `fit` takes to start, and for each step after that."""
    steps = max(task.steps // 400, 1) * 40
    x, y = task.batches(steps, 0)
    models = {method: task.model(make(1e-3, 10**6)) for method, make in METHODS.items()}
    task.model("adam").fit(x, y, task.batch_size, verbose=0)  # Libraries load on first use.
    fits = {
        method: functools.partial(model.fit, x, y, task.batch_size, shuffle=False, verbose=0)
        for method, model in models.items()
    }
    return {name: (t.first - t.later, t.later / steps) for name, t in race(fits, 7, 0).items()}


@app.command()
def defaults(
    optimizer: str, changes: list[str], data_dir: DataDir = None, out: Path = Path("runs/steps")
) -> None:
    """The best rate and its score, under each JSON object of arguments, on the other tasks."""
    kind = keras_demon.registry.class_of(optimizer)
    for name in tasks.FOR_DEFAULTS:
        trainer, rung = Trainer(name, data_dir, out), 0
        for change in changes:
            make = _demon(kind, **json.loads(change))
            rung, score = trainer.tuned(f"{optimizer} {change}", make, trainer.task.steps, rung)
            print(f"{name}; {change}: {score:.4f} at {_rate(rung)}", flush=True)


@app.command()
def rates(optimizer: str, data_dir: DataDir = None, out: Path = Path("runs/steps")) -> None:
    """How far each rate ends above the best, in short and long runs of the other tasks."""
    kind, rows = keras_demon.registry.class_of(optimizer), []

    def make(rate: float, steps: int) -> Any:
        return kind(rate, total_steps=steps)

    for name in tasks.FOR_DEFAULTS:
        trainer = Trainer(name, data_dir, out)
        for steps in (length * trainer.task.steps for length in LENGTHS):
            scores = [trainer.score(optimizer, make, rate, steps, 0) for rate in RATES]
            rows.append([name, steps, *(f"{score / min(scores) - 1:.1%}" for score in scores)])
    print_table(optimizer, ["Task", "Steps", *map(str, RATES)], rows)


if __name__ == "__main__":
    app()
