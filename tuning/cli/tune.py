"""`keras-demon tune`: every configuration of a grid, and then more seeds for the best."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import model_zoo
from tuning import display, results, storage
from tuning.cli import campaign
from tuning.cli.campaign import Campaign, Configuration, Finished, Stage, Tasks
from tuning.grids import Grid
from tuning.results import methods, winners


@dataclass(frozen=True, kw_only=True)
class Options:
    """`rerun_best` configurations of each problem, budget and method get `rerun_seeds` seeds."""

    limit: int | None = None
    data_dir: Path | None = None
    rerun_best: int = 0
    rerun_seeds: int = 5


def tune(grid: Grid, out: Path, options: Options) -> results.Results | None:
    """Run what `out` still lacks of the grid. A worker returns None."""
    plan = _Plan(grid, options)
    campaign.check_folder(out)
    display.say(plan.summary())
    plan.check_optimizers()
    if not Campaign(plan, out, Tasks(options.data_dir)).run():
        return None
    found = results.read(out)
    _summarise(found)
    display.say(f"Results: {out / results.TABLE}")
    return found


def estimate(grid: Grid, options: Options) -> None:
    """Count the runs, and time a few steps and an evaluation of each problem."""
    plan, tasks = _Plan(grid, options), Tasks(options.data_dir)
    display.say(plan.summary())
    plan.check_optimizers()
    groups = ([each for each, _ in x] for x in campaign.in_families(plan.configurations, [0]))
    try:
        parts = itertools.groupby(groups, key=lambda family: family[0].data)
        seconds = sum(_seconds(tasks, list(part), grid.seeds) for _, part in parts)
    except model_zoo.DataError as error:
        display.say(f"No time estimate without the data. {error}")
        return
    display.say(
        f"Estimated time: {display.duration(seconds)} on this machine, if nothing diverges."
    )


def _seconds(tasks: Tasks, part: list[list[Configuration]], seeds: int) -> float:
    from tuning.engine import prefixes

    def epochs(part: list[list[Configuration]]) -> int:
        return sum(each.settings["epochs"] for family in part for each in family)

    (compiling, per_epoch), task = tasks.measure(part[0][0]), tasks[part[0][0].data]
    sample = part[:: len(part) // 10 + 1]
    saved = sum(prefixes.steps_saved([task.course(x.settings, 0) for x in each]) for each in sample)
    trained = 1 - saved / task.steps_per_epoch / epochs(sample)
    programs = {methods.Method.of_settings(each.settings)[:2] for x in part for each in x}
    return len(programs) * compiling + seeds * epochs(part) * trained * per_epoch


class _Plan:
    def __init__(self, grid: Grid, options: Options) -> None:
        self.name, self._grid, self._options = grid.name, grid, options
        self.configurations = [
            Configuration(*each, holdout=True, limit=options.limit)
            for each in grid.configurations()
        ]

    def summary(self) -> str:
        count, seeds = len(self.configurations), self._grid.seeds
        return f"{self.name}: {count * seeds} runs ({count} configurations x {seeds} seeds)."

    def check_optimizers(self) -> None:
        """Have the library judge each value, in the first configuration that has it."""
        from tuning.settings import optimizers

        samples = {}
        for settings in (each.settings for each in reversed(self.configurations)):
            for key, value in settings.items():
                samples[settings["optimizer"], key, str(value)] = settings
        for settings in {id(each): each for each in samples.values()}.values():
            optimizers.make(settings, total_steps=1)
            optimizers.plateau(settings)

    def stages(self, finished: Finished) -> list[Stage]:
        grid, options = self._grid, self._options
        first = campaign.in_families(self.configurations, range(grid.seeds))
        runs = list(map(finished, itertools.chain(*first))) if options.rerun_best else [None]
        if None in runs:
            return [first]
        found = results.Results("", list(filter(None, runs)), None, apart=grid.apart)
        best = {
            storage.digest(each.settings)
            for entry in itertools.chain(*methods.contests(found).values())
            for each in entry.configurations[: options.rerun_best]
            if not each.diverged
        }
        chosen = (each for each in self.configurations if storage.digest(each.settings) in best)
        return [first, campaign.in_families(chosen, range(grid.seeds, options.rerun_seeds))]

    def notes(self, finished: Finished) -> dict[str, Any]:
        return {"apart": self._grid.apart}


def _summarise(found: results.Results) -> None:
    for contest, entries in methods.contests(found).items():
        for entry in entries:
            best, title = entry.best, f"{contest}, {entry.method.title}"
            if best.diverged:
                display.say(f"{title}: every configuration diverged.")
                continue
            varied = winners.varied(entry.configurations)
            chosen = {key: best.settings[key] for key in varied if key in best.settings}
            means = display.scores({split: best.mean(split) for split in ("validation", "test")})
            display.say(
                f"Best for {title}: {means} ({display.pairs(chosen | {'seeds': len(best.runs)})})"
            )
            for warning in winners.edge_warnings(entry.configurations):
                display.say(f"  {warning}")
