"""Runs of zoo problems in one folder, by one process or by a chief and its workers.

Each run is a file named after its settings, seed and data, and one whose file exists is done. That
is all there is to resuming, to extending a plan, and to never taking a result for another run's.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tuning import display, results, storage
from tuning.engine.folders import SearchFolder
from tuning.engine.trial import Trial
from tuning.errors import UsageError
from tuning.loop.devices import default_device
from tuning.settings import Settings, families

if TYPE_CHECKING:
    from tuning.engine.history import Progress
    from tuning.engine.problem_task import ProblemTask
    from tuning.oracles.planned import Job

MEASURE_SECONDS = 2.0


class Data(NamedTuple):
    """What the runs of one task have in common."""

    problem: str
    batch_size: int
    holdout: bool
    limit: int | None


@dataclass(frozen=True, eq=False)
class Configuration:
    settings: Settings
    sources: dict[str, str]
    holdout: bool
    limit: int | None

    @property
    def data(self) -> Data:
        return Data(self.settings["problem"], self.settings["batch_size"], self.holdout, self.limit)

    @functools.cached_property
    def name(self) -> str:
        return storage.digest([self.settings, self.holdout, self.limit])


Request: TypeAlias = tuple[Configuration, int]  # With a seed.
Stage: TypeAlias = list[list[Request]]  # The runs of an inner list may share prefixes.
Finished: TypeAlias = Callable[[Request], results.Run | None]


class Plan(Protocol):
    name: str
    configurations: list[Configuration]  # All that it may ask for.

    def stages(self, finished: Finished) -> list[Stage]:
        """All its runs. A stage starts when those before it are done, and may depend on them."""

    def notes(self, finished: Finished) -> dict[str, Any]:
        """More fields for search.json."""


def in_families(configurations: Iterable[Configuration], seeds: Iterable[int]) -> Stage:
    """A data set at a time, and seed by seed, so that a search cut short has covered the grid."""
    parts: dict[Data, dict[str, list[Configuration]]] = {}
    for each in configurations:
        part = parts.setdefault(each.data, {})
        part.setdefault(families.family_of(each.settings), []).append(each)
    return [
        [(each, seed) for each in family[start : start + families.MAX_FAMILY]]
        for part, seed in itertools.product(parts.values(), seeds)
        for family in part.values()
        for start in range(0, len(family), families.MAX_FAMILY)
    ]


class Tasks:
    """Holds one at a time, since each holds its data."""

    def __init__(self, data_dir: Path | None) -> None:
        self._data_dir = data_dir
        self._held: dict[Data, ProblemTask] = {}

    def __getitem__(self, data: Data) -> "ProblemTask":
        from tuning.engine.problem_task import ProblemTask

        if data not in self._held:
            self._held.clear()
            self._held[data] = ProblemTask(
                *data[:2], data_dir=self._data_dir, holdout=data.holdout, limit=data.limit
            )
        return self._held[data]

    def measure(self, configuration: Configuration) -> tuple[float, float]:
        """The seconds that compiling takes, and those of an epoch with its evaluation."""
        from tuning.settings import optimizers

        task, began = self[configuration.data], time.perf_counter()
        # A rate this low cannot diverge, and costs what any other does.
        optimizer = optimizers.make(configuration.settings | {"learning_rate": 1e-8}, 10**6)
        loop = task.loop(optimizer, seed=0)
        loop.train.begin_epoch()
        loop.train.advance(loop.steps(training=True), 0, 1)
        task.evaluate(loop.model)
        compiled, steps, count = time.perf_counter(), 0, 1
        while not steps or time.perf_counter() < compiled + MEASURE_SECONDS:
            done, logs = loop.train.advance(loop.steps(training=True), 0, count)
            float(logs["loss"])  # The device may be behind.
            steps, count = steps + done, 2 * done
        stepped = time.perf_counter()
        task.evaluate(loop.model)
        training = (stepped - compiled) / steps * task.steps_per_epoch
        return compiled - began, training + time.perf_counter() - stepped


def check_folder(out: Path) -> None:
    owners = {results.REQUEST: "`train`", results.RESULT: "`train`", results.JOURNAL: "a Tuner"}
    for name, owner in owners.items():
        if (out / name).exists():
            raise UsageError(f"{out} holds a run of {owner}. Choose another --out.")
    if (out / results.SEARCH).exists():
        results.read_document(out / results.SEARCH)
    elif (out / results.TABLE).exists():
        raise UsageError(
            f"{out} already has a {results.TABLE} from other work. Choose another --out."
        )


class Campaign:
    """A plan being carried out.

    Args:
        weight: What an epoch of a configuration costs, for the time left.
    """

    def __init__(
        self,
        plan: Plan,
        out: Path,
        tasks: Tasks,
        weight: Callable[[Configuration], float] = lambda configuration: 1.0,
    ) -> None:
        from tuning.engine.executor import Executor

        self._plan, self._out, self._tasks, self._weight = plan, out, tasks, weight
        self._configurations = {each.name: each for each in plan.configurations}
        self._executor = Executor(SearchFolder(out))
        self._executor.watch = self._watch
        search = out / results.SEARCH
        self._seen = results.read_document(search).get("problems", {}) if search.exists() else {}
        # Reading every data set first finds a missing one now, not in a week.
        self._inputs = {
            data: (tasks[data].inputs, tasks[data].variant_among(self._seen))
            for data in reversed(dict.fromkeys(each.data for each in plan.configurations))
        }
        self._table = results.Table(out, (each.settings for each in plan.configurations))
        self._bar = display.progress()
        self._progress = self._bar.add_task(plan.name)
        self._runs = self._runs_done = 0
        self._work = self._work_done = self._work_per_step = self._began = 0.0
        self._groups: dict[tuple[str, int], list[Request]] = {}

    def run(self) -> bool:
        """False on a worker."""
        from tuning.oracles import cluster
        from tuning.oracles.planned import PlanTuner

        tuner = PlanTuner(self._out, self._pending, self._do, self._done)
        if tuner.role == "worker":
            # With nothing left to do, there is no chief to wait for.
            if not all(map(self._is_done, _requests(self._stages()))):
                cluster.await_chief()
                tuner.run_trials()
            return False
        with storage.locked(self._out), self._bar:
            if tuner.role == "alone":
                storage.remove_partial_files(self._out)
            if self._pending():
                left = self._runs - self._runs_done
                display.say(f"{self._runs_done} done already, {left} to go, on {default_device()}.")
                tuner.run_trials()
        return True

    def _job(self, request: Request, variant: str | None = None) -> "Job":
        """A worker takes the chief's word for the variant: its hardware may round otherwise."""
        from tuning.oracles.planned import Job

        configuration, seed = request
        inputs, own = self._inputs[configuration.data]
        variant = own if variant is None else variant
        key = families.run_key(configuration.settings, seed, inputs + variant)
        return Job(configuration.name, seed, key, variant)

    def _is_done(self, request: Request, variant: str | None = None) -> bool:
        return results.run_path(self._out, self._job(request, variant).key).exists()

    def _finished(self, request: Request) -> results.Run | None:
        path = results.run_path(self._out, self._job(request).key)
        return results.read_run(path) if path.exists() else None

    def _stages(self) -> list[Stage]:
        stages = self._plan.stages(self._finished)
        groups = itertools.chain(*stages)
        self._groups = {(each.name, seed): group for group in groups for each, seed in group}
        return stages

    def _pending(self) -> "list[list[Job]]":
        """Record what the search consists of, and return what is to do of its present stage."""
        stages = self._stages()
        wanted = {self._job(request).key: request for request in _requests(stages)}
        notes = self._plan.notes(self._finished) | {"problems": self._seen}
        results.write_search(self._out, self._plan.name, list(wanted), **notes)
        self._table.write(results.read(self._out).runs)
        missing = [request for request in wanted.values() if not self._is_done(request)]
        self._runs, self._runs_done = len(wanted), len(wanted) - len(missing)
        self._work = self._work_done + sum(self._cost(each) for each, _ in missing)
        self._began = self._began or time.monotonic()
        self._bar.update(self._progress, total=self._work)
        for stage in stages:
            groups = ([self._job(x) for x in group if not self._is_done(x)] for group in stage)
            if pending := list(filter(None, groups)):
                return pending
        return []

    def _cost(self, configuration: Configuration) -> float:
        return float(configuration.settings["epochs"] * self._weight(configuration))

    def _do(self, job: "Job") -> None:
        configuration = self._configurations.get(job.configuration)
        if configuration is None or self._job((configuration, job.seed), job.variant) != job:
            raise UsageError("This worker's grid, options or data differ from the chief's.")
        later = [
            other.settings
            for other, seed in self._groups.get((job.configuration, job.seed), ())
            if other.name != job.configuration and not self._is_done((other, seed), job.variant)
        ]
        task = self._tasks[configuration.data]
        task.variant = job.variant
        if not configuration.holdout:
            out = self._out / "final" / job.key
            task.finish = lambda model: task.problem.finish(model, task.splits, out)
        self._work_per_step = self._weight(configuration) / task.steps_per_epoch
        trial = Trial(configuration.settings, job.seed, sources=configuration.sources, later=later)
        self._executor.run(task, trial)

    def _watch(self, progress: "Progress") -> None:
        done = self._work_done + progress.step * self._work_per_step
        self._bar.update(self._progress, completed=done)

    def _done(self, job: "Job") -> None:
        configuration = self._configurations[job.configuration]
        if (run := self._finished((configuration, job.seed))) is None:
            raise UsageError(
                f"A worker's result is not in {self._out}: all must share that folder."
            )
        self._table.add(run)
        self._runs_done += 1
        self._work_done += self._cost(configuration)
        self._bar.update(self._progress, completed=self._work_done)
        left = (time.monotonic() - self._began) * max(self._work / self._work_done - 1, 0)
        given = {k: v for k, v in run.settings.items() if run.sources[k] == "given"}
        if len({data.problem for data in self._inputs}) == 1:
            del given["problem"]
        display.say(
            f"[{self._runs_done}/{self._runs}, {display.duration(left)} left] "
            f"{display.pairs(given | {'seed': run.seed})}: {display.outcome(run)}"
        )


def _requests(stages: list[Stage]) -> Iterable[Request]:
    return (request for stage in stages for group in stage for request in group)
