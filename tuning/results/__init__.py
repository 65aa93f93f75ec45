"""Result folders: the one module that knows their format, which docs/tuning.md describes.

Later releases may add fields, each with a default here. Any other change raises `FORMAT`, and
this module goes on reading the older ones. Reading imports no Keras and runs no stored code.
"""

import contextlib
import csv
import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuning import storage
from tuning.errors import UsageError

FORMAT = 2
COMPLETED, DIVERGED = "completed", "diverged"
REQUEST, RESULT, SEARCH, TABLE = "run.json", "result.json", "search.json", "trials.csv"
JOURNAL = "oracle.jsonl"
# A Tuner's run repeats two of its logs under the names that a report looks for.
NAMED_CURVES = frozenset(("train", "validation"))


@dataclass(frozen=True, kw_only=True)
class Run:
    """One configuration, trained with one seed. docs/tuning.md explains each field."""

    status: str
    validation: float | None
    test: float | None
    metric: str
    maximize: bool
    settings: dict[str, Any]
    seed: int
    curves: dict[str, list[float | None]]
    steps: int = 0
    steps_per_epoch: int = 0
    seconds: float = 0.0
    limit: int | None = None
    holdout: bool = False
    shortened: bool = False
    sources: dict[str, str] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    final: dict[str, float] = field(default_factory=dict)
    inputs: str = ""
    environment: dict[str, Any] = field(default_factory=dict)
    fold: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    weights: str = ""
    evidence: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    search: str = ""
    epoch_seconds: list[float] = field(default_factory=list)
    method: str = ""
    fresh_seed: bool = False

    @property
    def is_of_a_problem(self) -> bool:
        """As against a user's own model, whose hyperparameters may have any name."""
        return "problem" in self.settings and not (self.evidence or self.unchecked)


def record(validation: float | None, test: float | None, **fields: Any) -> Run:
    """A run that has just ended. It diverged unless it has a score, and all of them are finite."""
    scores = [score for score in (validation, test) if score is not None]
    if scores and all(map(math.isfinite, scores)):
        return Run(status=COMPLETED, validation=validation, test=test, **fields)
    return Run(status=DIVERGED, validation=None, test=None, **fields)


@dataclass(frozen=True)
class Configuration:
    """The runs that differ only in their seed or fold."""

    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def diverged(self) -> bool:
        return any(run.status == DIVERGED for run in self.runs)

    def mean(self, split: str) -> float | None:
        """The mean "validation" or "test" score; None if any seed has none."""
        scores = [getattr(run, split) for run in self.runs]
        return None if None in scores else statistics.fmean(scores)


@dataclass(frozen=True)
class Results:
    """What a folder holds. docs/tuning.md explains the fields that come from search.json.

    `planned` counts runs, and is None where it is not known yet.
    """

    name: str
    runs: list[Run]
    planned: int | None
    apart: Sequence[str] = ()
    cells: dict[str, str] = field(default_factory=dict)
    closed: Sequence[str] = ()

    def configurations(self) -> list[Configuration]:
        """Best first, by mean validation score: test data never selects.

        Those with fresh or more seeds come first. A climb's short runs come after the others,
        and those that diverged last.
        """
        groups: dict[str, dict[Any, Run]] = {}
        for run in self.runs:
            alike = [run.settings, run.inputs, run.limit, run.holdout, run.metric]
            alike += [run.shortened, run.fresh_seed]
            # The same seed twice is no second opinion.
            groups.setdefault(storage.digest(alike), {})[run.seed, run.fold] = run
        return sorted((Configuration(list(x.values())) for x in groups.values()), key=_rank)


def _rank(configuration: Configuration) -> tuple[Any, ...]:
    first, score = configuration.runs[0], configuration.mean("validation") or 0.0
    is_short = first.shortened and not first.is_of_a_problem
    order = not first.fresh_seed, configuration.diverged, is_short, -len(configuration.runs)
    return *order, -score if first.maximize else score


def read(folder: str | Path) -> Results:
    """The results of `train`, `tune` or a `Tuner`, also while a search is running."""
    folder = Path(folder)
    if (folder / RESULT).exists():
        return Results(folder.resolve().name, [read_run(folder / RESULT)], planned=1)
    if not (folder / SEARCH).exists():
        raise UsageError(f"{folder} holds no results: it has neither {RESULT} nor {SEARCH}.")
    search = read_document(folder / SEARCH)
    keys, notes = (
        search["runs"],
        {k: search[k] for k in ("apart", "cells", "closed") if k in search},
    )
    if keys is None and search["format"] > 1 and (folder / JOURNAL).exists():
        latest = {x["id"]: x["runs"] for x in read_journal(folder / JOURNAL) if "id" in x}
        keys = dict.fromkeys(key for each in latest.values() for key in each)
    if keys is None:
        every = map(read_run, sorted((folder / "runs").glob("[!.]*.json")))
        runs = [run for run in every if run.inputs == search["inputs"]]
    else:
        paths = (run_path(folder, key) for key in keys)
        runs = [read_run(path) for path in paths if path.exists()]
    planned = None if search["runs"] is None else len(search["runs"])
    return Results(search["name"], runs, planned, **notes)


def run_path(folder: Path, key: str) -> Path:
    return folder / "runs" / f"{key}.json"


def read_run(path: Path) -> Run:
    document = read_document(path)
    known = {entry.name for entry in dataclasses.fields(Run)}
    try:
        return Run(**{name: value for name, value in document.items() if name in known})
    except TypeError as error:
        raise UsageError(f"{path} is not a run's result: {error}") from None


def write_run(path: Path, run: Run) -> None:
    write_document(path, vars(run))


def write_search(folder: Path, name: str, keys: Sequence[str] | None, **more: Any) -> None:
    """Say which of a folder's runs make up the search: these keys, or else the journal's."""
    write_document(folder / SEARCH, {"name": name, "inputs": "", "runs": keys, **more})


def read_journal(path: Path) -> list[dict[str, Any]]:
    """A header and events, up to any line that a kill has torn."""
    lines = []
    with contextlib.suppress(ValueError, RecursionError):
        for line in path.read_text(encoding="utf-8-sig").split("\n")[:-1]:
            lines += [dict(json.loads(line))] if line.strip() else []
    check_format(path, lines[0].get("format", 1) if lines else 1)
    return lines


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        version = int(document["format"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or was not written by keras-demon.") from error
    check_format(path, version)
    return dict(document)


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade keras-demon."
        )


def write_document(path: Path, content: dict[str, Any]) -> None:
    storage.write_json(path, {"format": FORMAT, **content})


class Table:
    """trials.csv: a view of the runs for spreadsheets, which nothing reads back."""

    def __init__(
        self, folder: Path, settings: Iterable[dict[str, Any]], fields: Iterable[str] = ()
    ) -> None:
        self._path = folder / TABLE
        self._fields = ["seed", *fields, "status", "validation", "test"]
        self._keys = list(dict.fromkeys(key for each in settings for key in each))

    def write(self, runs: Iterable[Run]) -> None:
        with storage.replacing(self._path) as partial:
            header = [*self._keys, *self._fields]
            self._append(partial, [header, *map(self._row, runs)])

    def add(self, run: Run) -> None:
        self._append(self._path, [self._row(run)])

    def _row(self, run: Run) -> list[Any]:
        return [*map(run.settings.get, self._keys), *(getattr(run, x) for x in self._fields)]

    def _append(self, path: Path, rows: list[list[Any]]) -> None:
        with path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([map(cell, row) for row in rows])


def cell(value: Any) -> str:
    """A value for a CSV file. Text that a spreadsheet would run as a formula is marked as text."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return show(value)


def show(value: Any) -> str:
    """A setting as short text; a schedule reads `step(at=[0.5, 0.75], factor=0.1)`."""
    if isinstance(value, dict):
        options = ", ".join(f"{key}={each}" for key, each in value.items() if key != "name")
        return f"{value['name']}({options})" if options else value["name"]
    return "" if value is None else str(value)
