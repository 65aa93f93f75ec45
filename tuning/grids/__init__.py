"""Grids: TOML files whose lists are crossed. The papers' are the files beside this one.

A file named `padam-PROBLEM.toml` is one grid for each problem that it mentions.
"""

import itertools
import math
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuning import settings, storage
from tuning.errors import UsageError, unknown
from tuning.settings import Settings, paper, problems

MAX_RUNS = 100_000
MAX_BYTES = 1_000_000
AROUND_BEST = "around-best"

# Each key's checked values.
Sweep = dict[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    """Each of `sweeps` has one problem, and gives every combination of its values.

    Each value of the keys in `apart` is a method of its own, where others compete within one.
    """

    name: str
    description: str
    seeds: int
    sweeps: list[Sweep]
    apart: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The number of configurations, before any repeats are dropped."""
        return sum(math.prod(map(len, sweep.values())) for sweep in self.sweeps)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(sweep["problem"][0] for sweep in self.sweeps))

    def override(self, epochs: int | None, seeds: int | None) -> "Grid":
        sweeps = [sweep | {"epochs": [epochs]} if epochs else sweep for sweep in self.sweeps]
        return replace(self, sweeps=sweeps, seeds=seeds or self.seeds)

    def configurations(self) -> list[tuple[Settings, dict[str, str]]]:
        """Every configuration's complete settings, and where each came from."""
        _check_size(self.size * self.seeds)
        resolved = (settings.resolve(given) for sweep in self.sweeps for given in _cross(sweep))
        return list({storage.digest(each[0]): each for each in resolved}.values())


@dataclass(frozen=True)
class _FromBest:
    """A learning rate some rungs from the paper's best, on the ladder ..., 1, 3, 10, ..."""

    rungs: int

    def rate(self, given: Settings) -> float:
        best = paper.best(given["problem"], given["optimizer"], given["epochs"])
        if not best:
            raise UsageError(
                f"The papers have no best rate for {given['optimizer']} on {given['problem']}: "
                f'list the rates in place of "{AROUND_BEST}".'
            )
        centre = best["learning_rate"][0]
        decade, half = divmod(round(2 * math.log10(centre)) + self.rungs, 2)
        return float(f"{3 if half else 1}e{decade}") if self.rungs else centre


def named() -> dict[str, Grid]:
    """The papers' grids."""
    grids = [grid for path in _files() for grid in _named_in(path)]
    return {grid.name: grid for grid in grids}


def get(reference: str) -> Grid:
    """A grid by its name, or from a file."""
    if reference.lower().endswith(".toml") or Path(reference).is_file():
        return read(Path(reference))
    grids, name = named(), reference.strip().lower()
    if name not in grids:
        raise unknown("grid", reference, grids)
    return grids[name]


def read(path: Path) -> Grid:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"A grid file may have at most {MAX_BYTES:,} bytes.")
        return _parse(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, which TOML requires.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*.toml"))


def _named_in(path: Path) -> Iterator[Grid]:
    grid = read(path)
    if "PROBLEM" not in grid.name:
        yield grid
        return
    for problem in grid.problems:
        sweeps = [sweep for sweep in grid.sweeps if sweep["problem"] == [problem]]
        yield replace(grid, name=grid.name.replace("PROBLEM", problem), sweeps=sweeps)


def _parse(path: Path, document: dict[str, Any]) -> Grid:
    shared = _spell(document, (*settings.KEYS, "description", "seeds", "apart", "sweep"))
    description, seeds = str(shared.pop("description", "")), shared.pop("seeds", 1)
    if type(seeds) is not int or seeds < 1:
        raise UsageError(f"seeds is how many to run, a whole number from 1; got {seeds!r}.")
    apart = [str(key) for key in _listed("apart", shared.pop("apart"))] if "apart" in shared else []
    tables = _listed("sweep", shared.pop("sweep", {}))
    if not all(isinstance(table, dict) for table in tables):
        raise UsageError("Each sweep must be a table, under [[sweep]].")
    sweeps = []
    for table in tables:
        given = shared | _spell(table, settings.KEYS)
        for key in ("problem", "optimizer"):
            if key not in given:
                raise UsageError(f"The key {key} is missing.")
        sweep = {key: _axis(key, value) for key, value in given.items()}
        for reference in sweep["problem"]:
            problem = problems.locate(reference, path.parent)
            epochs = sweep.get("epochs") or list(problems.get(problem).epochs)
            sweeps.append(sweep | {"problem": [problem], "epochs": epochs})
    return Grid(path.stem, description, seeds, sweeps, tuple(map(settings.spell, apart)))


def _spell(table: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    spelt: dict[str, Any] = {}
    for key, value in table.items():
        if settings.spell(key, known) in spelt:
            raise UsageError(f"{key} is set twice, under two spellings.")
        spelt[settings.spell(key, known)] = value
    return spelt


def _axis(key: str, value: Any) -> list[Any]:
    if key == "learning_rate" and value == AROUND_BEST:
        return [_FromBest(rungs) for rungs in range(-2, 3)]
    values: list[Any] = []
    for each in _listed(key, value):
        if isinstance(each, dict):  # A schedule, whose options are crossed too.
            options = {option: _listed(option.lower(), listed) for option, listed in each.items()}
            _check_size(len(values) + math.prod(map(len, options.values())))
            values += _product(options)
        else:
            values.append(each)
    return [settings.check(key, each) for each in values]


def _listed(key: str, value: Any) -> list[Any]:
    if value == []:
        raise UsageError(f"{key} is an empty list.")
    if not isinstance(value, list) or (key in settings.LISTS and not isinstance(value[0], list)):
        return [value]
    return value


def _product(axes: Sweep) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _cross(sweep: Sweep) -> Iterator[Settings]:
    for given in _product(sweep):
        if isinstance(given.get("learning_rate"), _FromBest):
            given["learning_rate"] = given["learning_rate"].rate(given)
        yield given


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UsageError(f"The grid has {runs:,} runs or more, and the limit is {MAX_RUNS:,}.")
