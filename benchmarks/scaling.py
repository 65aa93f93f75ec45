"""Time and memory at ten times a usual size, against ten times those of the usual size."""

import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

import keras_demon
import tuning
from benchmarks import search, update
from benchmarks.shapes import Shape
from benchmarks.timing import Ratio, in_new_process, seconds
from tuning import report, results


def _updates(shapes: list[Shape]) -> None:
    optimizer = keras_demon.DemonAdam(total_steps=update.HORIZON)
    step = update.keras_step(optimizer, shapes, update.FIT_MODE)
    for _ in range(20):
        step()


def _search(trials: int, folder: Path) -> None:
    def build(hp: Any) -> keras.Model:
        return search.small_model(keras_demon.DemonSGD(hp.Int("rate", 1, trials) / (100 * trials)))

    tuning.Tuner(build, directory=folder).search(**search.small_fit(200), verbose=0)


def _report(runs: int, folder: Path) -> None:
    """Four methods, each on a grid of five momenta and as many rates as it takes."""
    common: dict[str, Any] = {"metric": "loss", "maximize": False, "test": 1.0}
    common["curves"] = dict.fromkeys(("train", "validation", "test", "learning_rate"), (1.0,) * 100)
    for i in range(runs):
        settings = {"optimizer": f"method {i % 4}", "momentum": i // 4 % 5 / 5, "epochs": 100}
        settings["learning_rate"] = 1 + i // 100
        common |= {"settings": settings, "seed": i // 20 % 5, "validation": 1 + i / runs}
        run = results.Run(status=results.COMPLETED, **common)
        results.write_run(results.run_path(folder, str(i)), run)
    results.write_search(folder, "scaling", None)
    report.write(folder)


# A job of a given size in a given folder, and its usual size.
JOBS: dict[str, tuple[Callable[[int, Path], None], int]] = {
    "20 updates of {:,} tiny tensors": (lambda size, _: _updates([(8, 8)] * size), 200),
    "20 updates of {:,} million values": (lambda size, _: _updates([(size, 10**6)]), 10),
    "A `Tuner` search of {:,} trials": (_search, 30),
    "`report` on {:,} runs": (_report, 300),
}


def cost(name: str, size: int) -> tuple[float, float]:
    """Seconds, and the growth of the peak in MB. A job of size 1 first loads the libraries."""
    job, _ = JOBS[name]
    with tempfile.TemporaryDirectory() as folder:
        job(1, Path(folder, "first"))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        taken = seconds(lambda: job(size, Path(folder, "second")))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    return taken, max(growth, 1)


def compare() -> Iterator[Ratio]:
    for name, (_, size) in JOBS.items():
        costs = (in_new_process("benchmarks.scaling:cost", name, x) for x in (size, 10 * size))
        row = name.format(10 * size)
        for usual, large, column, unit in zip(*costs, ("time", "memory"), ("s", "MB"), strict=True):
            yield Ratio("Ten times the size", row, column, 10 * usual, large, unit)
