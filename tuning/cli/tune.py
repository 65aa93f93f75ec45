"""`keras-demon tune`: a grid's runs, each in a file named after its settings, seed and data.

A run whose file exists is done. That is all there is to resuming, to extending a grid, and to
never taking a result for that of another run.
"""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import model_zoo
from tuning import display, results, storage
from tuning.engine import prefixes as beginnings
from tuning.errors import UsageError
from tuning.grids import Grid
from tuning.results import winners
from tuning.settings import Settings

if TYPE_CHECKING:
    from tuning.engine.problem_task import Runner
    from tuning.loop import History
    from tuning.oracles.planned import Job

CHECKPOINT_SECONDS = 60.0
_MEASURE_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Options:
    """`rerun_best` configurations of each problem, budget and optimizer get `rerun_seeds` seeds."""

    limit: int | None = None
    data_dir: Path | None = None
    rerun_best: int = 0
    rerun_seeds: int = 5


def tune(grid: Grid, out: Path, options: Options) -> results.Results | None:
    """Run what `out` still lacks of the grid. A worker returns None."""
    plan = _Plan(grid, options)
    if (out / results.REQUEST).exists() or (out / results.RESULT).exists():
        raise UsageError(f"{out} holds a run of `train`. Choose another --out.")
    if (out / results.SEARCH).exists():
        results.read_document(out / results.SEARCH)
    elif (out / results.TABLE).exists():
        raise UsageError(
            f"{out} already has a {results.TABLE} from other work. Choose another --out."
        )
    plan.check_optimizers()
    return _Search(plan, out).run()


def estimate(grid: Grid, options: Options) -> None:
    """Count the runs, and time a few steps and an evaluation of each problem."""
    plan = _Plan(grid, options)
    display.say(plan.summary())
    plan.check_optimizers()
    try:
        seconds = sum(
            _seconds(plan.runner(groups[0][0]), groups, grid.seeds) for groups in plan.parts
        )
    except model_zoo.DataError as error:
        display.say(f"No time estimate without the data. {error}")
        return
    display.say(
        f"Estimated time: {display.duration(seconds)} on this machine, if nothing diverges."
    )


def _seconds(runner: "Runner", groups: list[list[Settings]], seeds: int) -> float:
    from tuning.settings import optimizers

    first = groups[0][0]
    began = time.perf_counter()
    # A rate this low cannot diverge, and costs what any other does.
    loop = runner.start(first, optimizers.make(first | {"learning_rate": 1e-8}, 10**6), seed=0)
    bursts = loop.train(10**6, seed=0)
    warm = next(bursts).step
    runner.evaluate()
    compiled = time.perf_counter()
    steps = next(
        h.step for h in bursts if time.perf_counter() > compiled + _MEASURE_SECONDS or h.diverged
    )
    stepped = time.perf_counter()
    runner.evaluate()
    per_step = (stepped - compiled) / (steps - warm)
    per_step += (time.perf_counter() - stepped) / runner.steps_per_epoch
    sample = groups[:: len(groups) // 10 + 1]
    trained = sum(map(runner.beginnings.steps_to_train, sample)) / _epochs(sample)
    programs = {
        (s["optimizer"], s.get("schedule", {}).get("name")) for group in groups for s in group
    }
    return len(programs) * (compiled - began) + seeds * _epochs(groups) * trained * per_step


def _epochs(groups: list[list[Settings]]) -> int:
    return sum(settings["epochs"] for group in groups for settings in group)


class _Plan:
    """A grid's configurations: `parts` share their data, and each holds groups of `beginnings`."""

    def __init__(self, grid: Grid, options: Options) -> None:
        self.grid, self.options = grid, options
        self.configurations = {storage.digest(each[0]): each for each in grid.configurations()}
        parts: dict[tuple[str, int], list[Settings]] = {}
        for settings, _ in self.configurations.values():
            parts.setdefault(_data_key(settings), []).append(settings)
        self.parts = [beginnings.groups(part) for part in parts.values()]
        self._runners: dict[tuple[str, int], Runner] = {}

    def summary(self) -> str:
        count, seeds = len(self.configurations), self.grid.seeds
        return f"{self.grid.name}: {count * seeds} runs ({count} configurations x {seeds} seeds)."

    def check_optimizers(self) -> None:
        """Have the library judge each value, in the first configuration that has it."""
        from tuning.settings import optimizers

        samples = {}
        for settings, _ in reversed(self.configurations.values()):
            for key, value in settings.items():
                samples[settings["optimizer"], key, str(value)] = settings
        for settings in {id(each): each for each in samples.values()}.values():
            optimizers.make(settings, total_steps=1)
            optimizers.plateau(settings)

    def runner(self, settings: Settings) -> "Runner":
        """One at a time, since each holds its data on the device."""
        from tuning.engine.problem_task import Runner

        key = _data_key(settings)
        if key not in self._runners:
            self._runners.clear()
            options = self.options
            self._runners[key] = Runner(
                *key, data_dir=options.data_dir, holdout=True, limit=options.limit
            )
        return self._runners[key]


def _data_key(settings: Settings) -> tuple[str, int]:
    return settings["problem"], settings["batch_size"]


class _Search:
    """A plan being carried out in a folder, by one process or by a chief and its workers."""

    def __init__(self, plan: _Plan, out: Path) -> None:
        self._plan, self._out = plan, out
        # Reading every data set first finds a missing one now, not in a week.
        firsts = [groups[0][0] for groups in reversed(plan.parts)]
        self._inputs = {_data_key(first): plan.runner(first).inputs for first in firsts}
        self._groups = {
            storage.digest(settings): group
            for groups in plan.parts
            for group in groups
            for settings in group
        }
        self._table = results.Table(out, (each for each, _ in plan.configurations.values()))
        self._bar = display.progress()
        self._task = self._bar.add_task("tuning")
        self._runs = self._runs_done = self._epochs = self._epochs_done = 0
        self._began = 0.0

    def run(self) -> results.Results | None:
        from tuning.oracles.planned import PlanTuner

        tuner = PlanTuner(self._out, self._pending, self._do, self._done)
        if tuner.role == "worker":
            # With nothing left to do, there is no chief to wait for.
            jobs = itertools.chain(*self._grid_jobs())
            if self._plan.options.rerun_best or not all(self._path(job).exists() for job in jobs):
                tuner.run_trials()
            return None
        with storage.locked(self._out), self._bar:
            display.say(self._plan.summary())
            if tuner.role == "alone":
                storage.remove_partial_files(self._out)
            if self._pending():
                display.say(
                    f"{self._runs_done} done already, {self._runs - self._runs_done} to go."
                )
                tuner.run_trials()
        found = results.read(self._out)
        _summarise(found)
        display.say(f"Results: {self._out / results.TABLE}")
        return found

    def _job(self, settings: Settings, seed: int) -> "Job":
        from tuning.oracles.planned import Job

        name = storage.digest(settings)
        return Job(name, seed, storage.digest([name, seed, self._inputs[_data_key(settings)]]))

    def _path(self, job: "Job") -> Path:
        return results.run_path(self._out, job.key)

    def _grid_jobs(self) -> "list[list[Job]]":
        """Seed by seed, so that a search cut short has covered the grid."""
        return [
            [self._job(settings, seed) for settings in group]
            for part in self._plan.parts
            for seed in range(self._plan.grid.seeds)
            for group in part
        ]

    def _pending(self) -> "list[list[Job]]":
        """Record what the search consists of, and return what of that is still to do."""
        plan, groups = self._plan, self._grid_jobs()
        finished = {
            job: results.read_run(self._path(job))
            for g in groups
            for job in g
            if self._path(job).exists()
        }
        if len(finished) == sum(map(len, groups)):
            for contest in winners.contests(results.Results("", list(finished.values()), None)):
                for best in contest[: plan.options.rerun_best]:
                    seeds = (
                        () if best.diverged else range(plan.grid.seeds, plan.options.rerun_seeds)
                    )
                    groups += [[self._job(best.settings, seed)] for seed in seeds]
        jobs = list(itertools.chain(*groups))
        results.write_search(self._out, plan.grid.name, "", [job.key for job in jobs])
        self._table.write(results.read(self._out).runs)
        pending = [[job for job in group if not self._path(job).exists()] for group in groups]
        self._runs, self._runs_done = len(jobs), len(jobs) - sum(map(len, pending))
        self._epochs = sum(self._settings(job)["epochs"] for group in pending for job in group)
        self._epochs_done, self._began = 0, time.monotonic()
        self._bar.reset(self._task, total=self._epochs)
        return [group for group in pending if group]

    def _settings(self, job: "Job") -> Settings:
        return self._plan.configurations[job.configuration][0]

    def _do(self, job: "Job") -> None:
        from tuning.engine.problem_task import Checkpoint

        known = job.configuration in self._plan.configurations
        if not known or self._job(self._settings(job), job.seed) != job:
            raise UsageError("This worker's grid, options or data differ from the chief's.")
        if self._path(job).exists():
            return
        settings, sources = self._plan.configurations[job.configuration]
        runner = self._plan.runner(settings)
        later = [
            other
            for other in self._groups[job.configuration]
            if other is not settings and not self._path(self._job(other, job.seed)).exists()
        ]
        checkpoint = Checkpoint(self._out / "checkpoints" / f"{job.key}.npz", CHECKPOINT_SECONDS)

        def watch(history: "History") -> None:
            epochs = history.step / runner.steps_per_epoch
            self._bar.update(self._task, completed=self._epochs_done + epochs)

        run = runner.run(
            settings, sources, job.seed, checkpoint=checkpoint, later=later, watch=watch
        )
        results.write_run(self._path(job), run)
        checkpoint.path.unlink(missing_ok=True)

    def _done(self, job: "Job") -> None:
        if not self._path(job).exists():
            raise UsageError(
                f"A worker's result is not in {self._out}: all must share that folder."
            )
        run = results.read_run(self._path(job))
        self._table.add(run)
        self._runs_done += 1
        self._epochs_done += run.settings["epochs"]
        self._bar.update(self._task, completed=self._epochs_done)
        left = (time.monotonic() - self._began) * (self._epochs / self._epochs_done - 1)
        given = {
            k: v for k, v in run.settings.items() if run.sources[k] == "given" and k != "problem"
        }
        display.say(
            f"[{self._runs_done}/{self._runs}, {display.duration(left)} left] "
            f"{display.pairs(given | {'seed': run.seed})}: {display.outcome(run)}"
        )


def _summarise(found: results.Results) -> None:
    for contest in winners.contests(found):
        best = contest[0]
        title = "{problem}, {epochs} epochs, {optimizer}".format(**best.settings)
        if best.diverged:
            display.say(f"{title}: every configuration diverged.")
            continue
        chosen = {
            key: best.settings[key] for key in winners.varied(contest) if key in best.settings
        }
        means = display.scores({split: best.mean(split) for split in ("validation", "test")})
        display.say(
            f"Best for {title}: {means} ({display.pairs(chosen | {'seeds': len(best.runs)})})"
        )
        for warning in winners.edge_warnings(contest):
            display.say(f"  {warning}")
