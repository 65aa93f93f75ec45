"""Runs a trial, unless the folder shows that it would come out as a stored run did.

A user's code always runs, as far as its first `fit`. If the evidence there is a stored run's, `fit`
gives the model that run's weights and returns at once. If the code then ends in the stored score,
the run is confirmed; otherwise it starts again, and trains. So a replay never makes a new result.

A run with something unchecked is taken on trust only by the search that made it, until that ends.
"""

import math
import time
import uuid
from collections.abc import Callable

from tuning import results
from tuning.engine import weights
from tuning.engine.evidence import Evidence
from tuning.engine.fit import Checkpoint, Fit
from tuning.engine.folders import SearchFolder
from tuning.engine.history import History, Progress, digest_weights
from tuning.engine.prefixes import Prefixes
from tuning.engine.trial import Outcome, Stored, Task, Trial
from tuning.errors import UsageError
from tuning.loop.devices import environment


# Not `Exception`s, so that they pass through a user's `except`.
class _Reused(BaseException):
    def __init__(self, stored: Stored) -> None:
        self.stored = stored


class _Unconfirmed(BaseException):
    pass


class Executor:
    """Runs trials into one folder.

    Attributes:
        search: Names the search under way, until it has finished.
        trusting: Take what cannot be checked on trust, whichever search it is from.
        tell: Gets the lines that the user must see.
        watch: Gets the progress of a run, several times a second.
    """

    def __init__(self, folder: SearchFolder) -> None:
        self.folder, self.prefixes = folder, Prefixes()
        self.search, self.trusting = uuid.uuid4().hex[:8], False
        self.tell: Callable[[str], None] = lambda line: None
        self.watch: Callable[[Progress], None] = lambda progress: None
        self.trained: set[str] = set()

    def run(self, task: Task, trial: Trial) -> Stored | None:
        """None if the task says that other runs stand for the trial."""
        if stored := self.usable(task.key(trial, None)):
            return self.take(stored)
        try:
            return _Attempt(self, task, trial, may_replay=True).perform()
        except _Reused as reused:
            return self.take(reused.stored)
        except _Unconfirmed:
            pass
        return _Attempt(self, task, trial, may_replay=False).perform()

    def usable(self, key: str) -> Stored | None:
        for stored in self.folder.candidates(key):
            run = stored.run
            if run.unchecked and not self.trusting and run.search != self.search:
                self.tell(retraining(run.unchecked))
            elif not run.weights or weights.is_whole(self.folder.weights_path(run.weights)):
                return stored
        return None

    def take(self, stored: Stored) -> Stored:
        if stored.run.unchecked and stored.key not in self.trained:
            self.tell(_resuming(stored.run.unchecked))
        return stored


def retraining(unchecked: list[str]) -> str:
    return (
        f"Training anew, since a change would not show in {', '.join(unchecked)}. The earlier "
        "files are kept. If nothing has changed, resume=True reuses them."
    )


def _resuming(unchecked: list[str]) -> str:
    return (
        f"Resuming, with no way to check that these are unchanged: {', '.join(unchecked)}. "
        "If one has changed, pass overwrite=True or another project_name."
    )


class _Attempt:
    """One pass through a task's code."""

    def __init__(self, executor: Executor, task: Task, trial: Trial, may_replay: bool) -> None:
        self._executor, self._folder = executor, executor.folder
        self._task, self._trial, self._may_replay = task, trial, may_replay
        self._first: Evidence | None = None
        self._last: Fit | None = None
        self._fits = self._steps = 0
        self._checkpoint: Checkpoint | None = None
        self._replayed: tuple[Stored, str] | None = None

    def perform(self) -> Stored | None:
        began = time.perf_counter()
        try:
            outcome = self._task.perform(self._trial, self._train)
        except Exception:
            if self._replayed:
                raise _Unconfirmed from None
            raise
        if self._replayed:
            return self._confirm(outcome, *self._replayed)
        return self._record(outcome, time.perf_counter() - began) if outcome else None

    def _train(self, fit: Fit) -> History:
        if self._replayed:
            raise _Unconfirmed
        self._fits, self._last, checkpoint = self._fits + 1, fit, None
        if self._fits == 1:
            self._first = fit.evidence
            key = self._task.key(self._trial, fit.evidence)
            if self._may_replay and fit.evidence and (stored := self._executor.usable(key)):
                return self._replay(fit, stored)
            checkpoint = self._checkpoint = self._checkpoint_for(key, fit)
        seed = self._trial.seed + (self._fits - 1) * 1_000_003
        history = fit.run(seed, checkpoint, self._executor.prefixes, self._executor.watch)
        self._steps += fit.progress.step
        return history

    def _checkpoint_for(self, key: str, fit: Fit) -> Checkpoint:
        unchecked = fit.evidence.unchecked if fit.evidence else []
        path = self._folder.checkpoint_path(f"{key}-{self._executor.search}" if unchecked else key)
        if unchecked and path.exists():
            self._executor.tell(_resuming(unchecked))
        return Checkpoint(path, self._folder.checkpoint_seconds)

    def _replay(self, fit: Fit, stored: Stored) -> History:
        run = stored.run
        if run.weights:
            try:  # Also for a run taken on trust: later trials may share some of these layers.
                weights.restore(fit.model, self._folder.weights_path(run.weights))
            except UsageError:
                if not run.unchecked:
                    raise _Unconfirmed from None
        if run.unchecked or run.status == results.DIVERGED:
            raise _Reused(stored)
        self._replayed = stored, digest_weights(fit.model)
        curves = {name: run.curves[name] for name in run.curves.keys() - results.NAMED_CURVES}
        fit.model.history = history = History(curves, run.scores)
        fit.progress.logs[self._replayed[1]] = run.scores
        return history

    def _confirm(self, outcome: Outcome | None, stored: Stored, loaded: str) -> Stored:
        assert self._last is not None and stored.run.validation is not None
        if (
            outcome is None
            or not math.isclose(outcome.validation or 0, stored.run.validation, rel_tol=1e-6)
            or self._evidence(outcome) != Evidence(stored.run.evidence)
            or self._task.settings(self._trial) != stored.run.settings
            or digest_weights(self._last.model) != loaded
        ):
            raise _Unconfirmed
        return stored

    def _evidence(self, outcome: Outcome) -> Evidence:
        parts = [each for each in (self._first, outcome.evidence) if each]
        unchecked = [name for each in parts for name in each.unchecked]
        unchecked += ["the later calls of fit"] * (self._fits > 1)
        return Evidence({k: v for each in parts for k, v in each.facts.items()}, unchecked)

    def _record(self, outcome: Outcome, seconds: float) -> Stored:
        folder, task, trial, last = self._folder, self._task, self._trial, self._last
        progress = last.progress if last else Progress()
        evidence, key = self._evidence(outcome), task.key(trial, self._first)
        if evidence.facts or evidence.unchecked:
            key = folder.with_suffix(key)
        fields = {
            "metric": task.metric,
            "maximize": task.maximize,
            "settings": task.settings(trial),
            "seed": trial.seed,
            "fold": trial.fold,
            "sources": trial.sources,
            "curves": progress.curves,
            "steps": self._steps,
            "steps_per_epoch": (last.loop.train.steps if last else 0) or 0,
            # A prefix or a checkpoint brings its own time.
            "seconds": round(progress.seconds if self._fits == 1 else seconds, 3),
            "epoch_seconds": progress.epoch_seconds
            * (len(progress.epoch_seconds) == progress.epochs),
            "optimizer": last.optimizer if last else {},
            "weights": key if outcome.save_weights else "",
            "evidence": evidence.facts,
            "unchecked": evidence.unchecked,
            "search": self._executor.search if evidence.unchecked else "",
            "environment": environment(),
        }
        run = results.record(outcome.validation, outcome.test, **fields | outcome.details)
        if folder.writes:
            if outcome.save_weights:
                outcome.save_weights(folder.weights_path(key))
            results.write_run(folder.run_path(key), run)
            if self._checkpoint:
                self._checkpoint.path.unlink(missing_ok=True)
        self._executor.trained.add(key)
        return Stored(key, run)
