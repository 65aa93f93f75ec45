"""`keras-demon tune`: a grid's runs, each in a file named after its settings, seed and data.

A run whose file exists is done. That is all there is to resuming, to extending a grid, and to
never taking a result for that of another run.
"""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import model_zoo
from tuning import display, results, storage
from tuning.engine.folders import SearchFolder
from tuning.engine.trial import Trial
from tuning.errors import UsageError
from tuning.grids import Grid
from tuning.results import methods, winners
from tuning.settings import Settings, families

if TYPE_CHECKING:
    from tuning.engine.history import Progress
    from tuning.engine.problem_task import ProblemTask
    from tuning.oracles.planned import Job

_MEASURE_SECONDS = 2.0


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
    for name, owner in (
        (results.REQUEST, "`train`"),
        (results.RESULT, "`train`"),
        (results.JOURNAL, "a Tuner"),
    ):
        if (out / name).exists():
            raise UsageError(f"{out} holds a run of {owner}. Choose another --out.")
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
        seconds = sum(_seconds(plan.task(part[0][0]), part, grid.seeds) for part in plan.parts)
    except model_zoo.DataError as error:
        display.say(f"No time estimate without the data. {error}")
        return
    display.say(
        f"Estimated time: {display.duration(seconds)} on this machine, if nothing diverges."
    )


def _seconds(task: "ProblemTask", part: list[list[Settings]], seeds: int) -> float:
    from tuning.engine import prefixes
    from tuning.settings import optimizers

    began = time.perf_counter()
    # A rate this low cannot diverge, and costs what any other does.
    loop = task.loop(optimizers.make(part[0][0] | {"learning_rate": 1e-8}, 10**6), seed=0)
    loop.train.begin_epoch()
    loop.train.advance(loop.steps(training=True), 0, 1)
    task.evaluate(loop.model)
    compiled, steps, count = time.perf_counter(), 0, 1
    while not steps or time.perf_counter() < compiled + _MEASURE_SECONDS:
        done, logs = loop.train.advance(loop.steps(training=True), 0, count)
        float(logs["loss"])  # The device may be behind.
        steps, count = steps + done, 2 * done
    stepped = time.perf_counter()
    task.evaluate(loop.model)
    per_epoch = (stepped - compiled) / steps * task.steps_per_epoch + time.perf_counter() - stepped
    sample = part[:: len(part) // 10 + 1]
    saved = sum(prefixes.steps_saved([task.course(x, 0) for x in family]) for family in sample)
    trained = 1 - saved / task.steps_per_epoch / _epochs(sample)
    programs = {(s["optimizer"], s.get("schedule", {}).get("name")) for x in part for s in x}
    return len(programs) * (compiled - began) + seeds * _epochs(part) * trained * per_epoch


def _epochs(part: list[list[Settings]]) -> int:
    return sum(settings["epochs"] for family in part for settings in family)


class _Plan:
    """A grid's configurations: `parts` share their data, and each is a list of families."""

    def __init__(self, grid: Grid, options: Options) -> None:
        self.grid, self.options = grid, options
        self.configurations = {storage.digest(each[0]): each for each in grid.configurations()}
        parts: dict[tuple[str, int], list[Settings]] = {}
        for settings, _ in self.configurations.values():
            parts.setdefault(_data_key(settings), []).append(settings)
        self.parts = [families.families(part) for part in parts.values()]
        self._tasks: dict[tuple[str, int], ProblemTask] = {}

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

    def task(self, settings: Settings) -> "ProblemTask":
        """One at a time, since each holds its data."""
        from tuning.engine.problem_task import ProblemTask

        key = _data_key(settings)
        if key not in self._tasks:
            self._tasks.clear()
            options = self.options
            self._tasks[key] = ProblemTask(
                *key, data_dir=options.data_dir, holdout=True, limit=options.limit
            )
        return self._tasks[key]


def _data_key(settings: Settings) -> tuple[str, int]:
    return settings["problem"], settings["batch_size"]


class _Search:
    """A plan being carried out in a folder, by one process or by a chief and its workers."""

    def __init__(self, plan: _Plan, out: Path) -> None:
        from tuning.engine.executor import Executor

        self._plan, self._out = plan, out
        self._executor = Executor(SearchFolder(out))
        self._executor.watch = self._watch
        search = out / results.SEARCH
        self._seen = results.read_document(search).get("problems", {}) if search.exists() else {}
        # Reading every data set first finds a missing one now, not in a week.
        self._inputs: dict[tuple[str, int], tuple[str, str]] = {}
        for part in reversed(plan.parts):
            task = plan.task(part[0][0])
            self._inputs[_data_key(part[0][0])] = task.inputs, task.variant_among(self._seen)
        self._families = {
            storage.digest(settings): family
            for part in plan.parts
            for family in part
            for settings in family
        }
        self._table = results.Table(out, (each for each, _ in plan.configurations.values()))
        self._bar = display.progress()
        self._task = self._bar.add_task("tuning")
        self._runs = self._runs_done = self._epochs = self._epochs_done = 0
        self._began, self._steps_per_epoch = 0.0, 1

    def run(self) -> results.Results | None:
        from tuning.oracles import cluster
        from tuning.oracles.planned import PlanTuner

        tuner = PlanTuner(self._out, self._pending, self._do, self._done)
        if tuner.role == "worker":
            # With nothing left to do, there is no chief to wait for.
            jobs = itertools.chain(*self._grid_jobs())
            if self._plan.options.rerun_best or not all(self._path(job).exists() for job in jobs):
                cluster.await_chief()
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

    def _job(self, settings: Settings, seed: int, variant: str | None = None) -> "Job":
        """A worker takes the chief's word for the variant: its hardware may round otherwise."""
        from tuning.oracles.planned import Job

        inputs, own = self._inputs[_data_key(settings)]
        variant = own if variant is None else variant
        key = families.run_key(settings, seed, inputs + variant)
        return Job(storage.digest(settings), seed, key, variant)

    def _path(self, job: "Job") -> Path:
        return results.run_path(self._out, job.key)

    def _grid_jobs(self) -> "list[list[Job]]":
        """Seed by seed, so that a search cut short has covered the grid."""
        return [
            [self._job(settings, seed) for settings in family]
            for part in self._plan.parts
            for seed in range(self._plan.grid.seeds)
            for family in part
        ]

    def _pending(self) -> "list[list[Job]]":
        """Record what the search consists of, and return what of that is still to do."""
        plan, groups = self._plan, self._grid_jobs()
        paths = [self._path(job) for group in groups for job in group]
        if plan.options.rerun_best and all(map(Path.exists, paths)):
            finished = results.Results("", list(map(results.read_run, paths)), None)
            seeds = range(plan.grid.seeds, plan.options.rerun_seeds)
            for entry in itertools.chain(*methods.contests(finished).values()):
                for best in entry.configurations[: plan.options.rerun_best]:
                    groups += [[self._job(best.settings, x)] for x in seeds if not best.diverged]
        jobs = list(itertools.chain(*groups))
        keys = [job.key for job in jobs]
        results.write_search(self._out, plan.grid.name, keys, problems=self._seen)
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
        known = job.configuration in self._plan.configurations
        if not known or self._job(self._settings(job), job.seed, job.variant) != job:
            raise UsageError("This worker's grid, options or data differ from the chief's.")
        settings, sources = self._plan.configurations[job.configuration]
        later = [
            other
            for other in self._families[job.configuration]
            if other is not settings
            and not self._path(self._job(other, job.seed, job.variant)).exists()
        ]
        task = self._plan.task(settings)
        task.variant, self._steps_per_epoch = job.variant, task.steps_per_epoch
        self._executor.run(task, Trial(settings, job.seed, sources=sources, later=later))

    def _watch(self, progress: "Progress") -> None:
        epochs = progress.step / self._steps_per_epoch
        self._bar.update(self._task, completed=self._epochs_done + epochs)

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
        given: dict[str, Any] = {
            k: v for k, v in run.settings.items() if run.sources[k] == "given" and k != "problem"
        }
        display.say(
            f"[{self._runs_done}/{self._runs}, {display.duration(left)} left] "
            f"{display.pairs(given | {'seed': run.seed})}: {display.outcome(run)}"
        )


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
