"""The Demon paper's results, and which of our runs may stand beside them."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

import model_zoo
from tuning.results import Run
from tuning.results.methods import Method

SEEDS = 5


class Published(NamedTuple):
    mean: float
    std: float
    source: str
    grid: str  # The grid that looks for its settings, where the paper does not print them.


@functools.cache
def cells() -> dict[tuple[str, int, Method], Published]:
    """By problem, epochs and method."""
    text = Path(__file__).with_name("published.csv").read_text(encoding="utf-8")
    found = {}
    for row in csv.DictReader(text.splitlines()):
        delay = float(row["delay"] or 0)
        method = Method(row["optimizer"], row["schedule"], row["momentum_schedule"], delay)
        cell = Published(float(row["mean"]), float(row["std"]), row["source"], row["grid"])
        found[row["problem"], int(row["epochs"]), method] = cell
    return found


def why_not_comparable(run: Run) -> str | None:
    problem = run.settings.get("problem")
    if not run.is_of_a_problem or problem not in model_zoo.names():
        return "it is not one of the papers' problems"
    if run.limit is not None:
        return f"it used at most {run.limit} examples of each split"
    if run.shortened:
        return f"{run.settings['epochs']} epochs is none of the paper's budgets"
    if problem == "cifar10-ncsn":
        return "the paper's figure is an Inception score"
    return None


def beside(run: Run) -> Published | None:
    if why_not_comparable(run):
        return None
    return cells().get((run.settings["problem"], run.settings["epochs"], Method.of(run)))
