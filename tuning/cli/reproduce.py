"""`keras-demon reproduce`: the paper's published results, run as it ran them, and judged."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import model_zoo
from tuning import display, results, settings, storage
from tuning.cli import campaign
from tuning.cli.campaign import Campaign, Configuration, Finished, Stage, Tasks
from tuning.errors import UsageError
from tuning.reproduction import cells
from tuning.reproduction.cells import Cell
from tuning.results.methods import Method
from tuning.settings import problems

NAME = "reproduction"
_OURS = "not in the paper"


@dataclass(frozen=True, kw_only=True)
class Options:
    """`only` picks among the paper's optimizers. `also` adds others, at their defaults."""

    problem: str | None = None
    epochs: int | None = None
    seeds: int = cells.SEEDS
    printed_only: bool = False
    only: Sequence[str] = ()
    also: Sequence[str] = ()
    data_dir: Path | None = None


def reproduce(options: Options, out: Path | None) -> None:
    """With no `out`, only count the runs and estimate their time."""
    chosen = _choose(options)
    if out is not None:
        campaign.check_folder(out)
    display.say(f"{len(chosen)} results, {options.seeds} seeds each. Timing each problem.")
    tasks = Tasks(options.data_dir)
    seconds = _time_epochs(chosen, tasks, may_skip=options.problem is None)
    chosen = [cell for cell in chosen if cell.problem in seconds]
    plan = _Plan(chosen, options.seeds, seconds)
    requests = [each for stage in plan.stages(lambda _: None) for each in itertools.chain(*stage)]
    total = sum(each.settings["epochs"] * plan.weight(each) for each, _ in requests)
    tuning = sum(each.holdout for each, _ in requests)
    display.say(
        f"{len(requests)} runs, {tuning} of them to find settings that the paper does not print. "
        f"From the start, they take about {display.duration(total)} on this machine."
    )
    if out is not None and Campaign(plan, out, tasks, plan.weight).run():
        _show(out)


def _choose(options: Options) -> list[Cell]:
    chosen = cells.cells()
    if options.problem:
        name = problems.get(options.problem).name
        if not (chosen := [cell for cell in chosen if cell.problem == name]):
            raise UsageError(f"The papers publish no scores for {name}. Use `tune` on its grids.")
    budgets = sorted({cell.epochs for cell in chosen})
    if options.epochs and options.epochs not in budgets:
        raise UsageError(f"No result is published for {options.epochs} epochs, only for {budgets}.")
    chosen = [
        cell
        for cell in chosen
        if options.epochs in (None, cell.epochs) and (cell.is_printed or not options.printed_only)
    ]
    published = sorted({cell.method.optimizer for cell in chosen})
    only = [settings.check("optimizer", name) for name in options.only]
    if absent := [name for name in only if name not in published]:
        raise UsageError(
            f"None of these results is of {absent[0]}, only of {', '.join(published)}."
        )
    chosen = [cell for cell in chosen if cell.method.optimizer in (only or published)]
    methods = [Method(settings.check("optimizer", name)) for name in options.also]
    columns = dict.fromkeys((cell.problem, cell.epochs) for cell in chosen)
    ours = (Cell(*x, method, 0, None, _OURS, (), True, "") for x in columns for method in methods)
    return [*chosen, *ours]


def _time_epochs(chosen: list[Cell], tasks: Tasks, may_skip: bool) -> dict[str, float]:
    """The seconds that an epoch of each problem takes."""
    seconds = {}
    for problem, cell in {cell.problem: cell for cell in reversed(chosen)}.items():
        try:
            seconds[problem] = tasks.measure(_configurations(cell, holdout=False)[0])[1]
        except model_zoo.DataError as error:
            if not may_skip:
                raise
            display.say(f"Leaving out {problem}. {error}")
    if not seconds:
        raise model_zoo.DataError("None of the problems has its data.")
    return seconds


def _configurations(cell: Cell, holdout: bool) -> list[Configuration]:
    limit = cells.TRAINING_EXAMPLES.get(cell.problem)
    return [Configuration(*each, holdout=holdout, limit=limit) for each in cell.candidates()]


class _Plan:
    """A cell with several candidates first tries each with one seed, on a holdout."""

    name = NAME

    def __init__(self, chosen: list[Cell], seeds: int, seconds: dict[str, float]) -> None:
        self._seeds, self._seconds = range(seeds), seconds
        self._finals = {cell: _configurations(cell, holdout=False) for cell in chosen}
        self._tries = {
            cell: _configurations(cell, holdout=True) if len(finals) > 1 else []
            for cell, finals in self._finals.items()
        }
        self.configurations = list(itertools.chain(*self._finals.values(), *self._tries.values()))

    def weight(self, configuration: Configuration) -> float:
        return self._seconds[configuration.settings["problem"]]

    def stages(self, finished: Finished) -> list[Stage]:
        """The cheapest first, a column of the paper at a time."""
        columns: dict[tuple[str, int, bool], list[Cell]] = {}
        for cell, tries in self._tries.items():
            columns.setdefault((cell.problem, cell.epochs, bool(tries)), []).append(cell)

        def cost(key: tuple[str, int, bool]) -> float:
            runs = sum(len(self._tries[cell]) + len(self._seeds) for cell in columns[key])
            return runs * key[1] * self._seconds[key[0]]

        stages = []
        for column in map(columns.__getitem__, sorted(columns, key=cost)):
            tried = {each.name: each for cell in column for each in self._tries[cell]}
            # Until its tries are done, a cell's first candidate stands in, only to be counted.
            winners = (self._winner(cell, finished) or self._finals[cell][0] for cell in column)
            stages.append(campaign.in_families(tried.values(), [0]))
            stages.append(campaign.in_families({x.name: x for x in winners}.values(), self._seeds))
        return stages

    def notes(self, finished: Finished) -> dict[str, Any]:
        winners = {cell.name: self._winner(cell, finished) for cell in self._finals}
        return {"cells": {name: storage.digest(x.settings) for name, x in winners.items() if x}}

    def _winner(self, cell: Cell, finished: Finished) -> Configuration | None:
        runs = [finished((each, 0)) for each in self._tries[cell]]
        if not runs or None in runs:
            return None if runs else self._finals[cell][0]
        best = results.Results("", list(filter(None, runs)), None).configurations()[0]
        return next(each for each in self._finals[cell] if each.settings == best.settings)


def _show(out: Path) -> None:
    from tuning.reproduction import table

    runs = table.runs_of(out)
    with storage.replacing(out / table.FILE) as partial:
        runs.to_csv(partial, index=False)
    for title, rows, order in table.columns(runs):
        display.say(f"\n{title}")
        display.table(list(rows.columns), rows.to_numpy().tolist())
        display.say(order or "Too few results to judge the paper's order of the methods.")
    display.say(f"\nEach run: {out / table.FILE}")
