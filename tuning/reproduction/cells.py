"""The Demon paper's results, and which of our runs may stand beside them."""

import csv
import functools
import math
from pathlib import Path
from typing import NamedTuple

import model_zoo
from tuning import grids, settings, storage
from tuning.results import Results, Run
from tuning.results.methods import Method
from tuning.settings import Settings

SEEDS = 5
# The appendix trains these on 50,000 of the 60,000 images.
TRAINING_EXAMPLES = {"mnist-vae": 50_000, "fmnist-capsnet": 50_000}


class Cell(NamedTuple):
    """A published figure. One that is infinite stands for divergence.

    Attributes:
        std: None where the paper gives none.
        grids: The experiments that it is a result of, as the names of their grids begin.
        is_printed: The paper prints its settings; `given` adds to the defaults. Otherwise its
            first grid holds the candidates.
    """

    problem: str
    epochs: int
    method: Method
    mean: float
    std: float | None
    source: str
    grids: tuple[str, ...]
    is_printed: bool
    given: str

    @property
    def name(self) -> str:
        return f"{self.problem}, {self.epochs} epochs, {self.method.title}, {self.source}"

    def candidates(self) -> list[tuple[Settings, dict[str, str]]]:
        """Complete settings, and where each came from."""
        if not self.is_printed:
            return _configurations(self.grids[0], self.problem).get((self.epochs, self.method), [])
        method = self.method
        given = {"problem": self.problem, "epochs": self.epochs, "optimizer": method.optimizer}
        given |= {"delay": method.delay} if method.optimizer.startswith("demon") else {}
        assignments = filter(None, [*self.given.split(";"), method.detail])
        given |= dict(map(settings.parse_assignment, assignments))
        return [settings.resolve({key: settings.check(key, x) for key, x in given.items()})]


@functools.cache
def cells() -> list[Cell]:
    text = Path(__file__).with_name("published.csv").read_text(encoding="utf-8")
    return list(map(_cell, csv.DictReader(text.splitlines())))


def _cell(row: dict[str, str]) -> Cell:
    schedules = row["schedule"], row["momentum_schedule"]
    detail = row["momentum"] and f"momentum={row['momentum']}"
    return Cell(
        problem=row["problem"],
        epochs=int(row["epochs"]),
        method=Method(row["optimizer"], *schedules, float(row["delay"] or 0), detail),
        mean=float(row["mean"]),
        std=float(row["std"]) if row["std"] else None,
        source=row["source"],
        grids=tuple(row["grids"].split()),
        is_printed=row["settings"] == "printed",
        given=row["given"],
    )


@functools.cache
def _named_grids() -> dict[str, grids.Grid]:
    return grids.named()


@functools.cache
def _configurations(
    experiment: str, problem: str
) -> dict[tuple[int, Method], list[tuple[Settings, dict[str, str]]]]:
    grid = _named_grids().get(f"{experiment}-{problem}") or _named_grids()[experiment]
    found: dict[tuple[int, Method], list[tuple[Settings, dict[str, str]]]] = {}
    for each, sources in grid.configurations():
        if each["problem"] == problem:
            found.setdefault((each["epochs"], Method.of_settings(each)), []).append((each, sources))
    return found


def show(mean: float, std: float | None) -> str:
    """As the paper prints it."""
    return "diverged" if math.isinf(mean) else f"{mean:.2f}" + (f" ± {std:.2f}" if std else "")


def why_not_comparable(run: Run) -> str | None:
    problem = run.settings.get("problem", "")
    if not run.is_of_a_problem or problem not in model_zoo.names():
        return "it is not one of the papers' problems"
    if run.limit not in (None, TRAINING_EXAMPLES.get(problem)):
        return f"it used at most {run.limit} examples of each split"
    if run.shortened:
        return f"{run.settings['epochs']} epochs is none of the paper's budgets"
    if problem == "cifar10-ncsn":
        return "the paper's figure is an Inception score"
    return None


def beside(run: Run, method: Method, results: Results) -> Cell | None:
    """The figure of the experiment that `results` are of, and never another's."""
    if why_not_comparable(run):
        return None
    problem, epochs = run.settings["problem"], run.settings["epochs"]
    alike = [x for x in cells() if (x.problem, x.epochs, x.method) == (problem, epochs, method)]
    if results.cells:
        name = storage.digest(run.settings)
        return next((x for x in alike if results.cells.get(x.name) == name), None)
    is_papers = results.name in _named_grids()
    experiment = results.name.removesuffix(f"-{problem}") if is_papers else "demon"
    own = [cell for cell in alike if experiment in cell.grids]
    return own[0] if own else alike[0] if len(alike) == 1 and not is_papers else None
