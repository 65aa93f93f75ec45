"""One call of `fit` within a run: recorded, resumable, and scored by the weights that it leaves."""

import dataclasses
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from tuning.engine import callbacks as known
from tuning.engine.evidence import Evidence
from tuning.engine.history import History, Progress, Recorder, digest_weights, numbers
from tuning.engine.prefixes import Course, Later, Prefixes
from tuning.engine.snapshots import Snapshot
from tuning.errors import UsageError
from tuning.loop import descriptions
from tuning.loop.epochs import Loop
from tuning.loop.stock import StockLoop


@dataclass(frozen=True)
class Checkpoint:
    """A run resumes from `path`, and saves there after an epoch once `seconds` have passed."""

    path: Path
    seconds: float


@dataclass(kw_only=True)
class Fit:
    """A loop, and what it is to be run with.

    Attributes:
        evidence: None for a problem, whose settings, seed and data say all.
        resumable: A checkpoint holds all its state.
        course, later: Its hyperparameters' course, if it may share a prefix, and those of the
            runs to come, if they are known.
        followers: The callbacks that must be shown the epochs of a shared prefix.
        vital: The figures that, like the loss, are finite unless the run has diverged.
        sample: A batch of inputs, for their shapes.
    """

    loop: Loop | StockLoop
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    initial_epoch: int = 0
    validation_freq: Any = 1
    evidence: Evidence | None = None
    resumable: bool = True
    course: Course | None = None
    later: Later = None
    followers: Collection[keras.callbacks.Callback] = ()
    vital: Collection[str] = ("val_loss",)
    sample: Any = None
    progress: Progress = field(default_factory=Progress)
    optimizer: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> keras.Model:
        return self.loop.model

    def run(
        self,
        seed: int,
        checkpoint: Checkpoint | None,
        prefixes: Prefixes,
        watch: Callable[[Progress], None],
    ) -> History:
        self.optimizer = descriptions.describe(self.model.optimizer)  # Before a callback acts.
        checkpoint = checkpoint if self.resumable else None
        start = self._resume(checkpoint) or self._join(prefixes)
        steps = self.loop.train.steps
        self.progress.planned_steps = steps and steps * (self.epochs - self.initial_epoch)
        forks = prefixes.forks(self.course, self.later) if self.course else set()
        foreseen = self.course.values if self.course else {}
        recorder = Recorder(self.progress, self.vital, self.evidence is not None, foreseen)
        recorder.async_safe = isinstance(self.loop, StockLoop)
        history = History(self.progress.curves)
        keeper = _Keeper(self, start, checkpoint, prefixes, forks, watch)
        in_epoch = self.progress.step - self.progress.epochs * (steps or 0)
        self.loop.fit(
            self.epochs,
            [*self.callbacks, recorder, keeper, history],
            seed=seed,
            initial_epoch=self.initial_epoch + self.progress.epochs,
            initial_batch=in_epoch if start and start.is_prefix else 0,
            validation_freq=self.validation_freq,
        )
        history.scores = self.scores()
        return history

    def scores(self) -> dict[str, float]:
        """The figures of the weights that the model has now. Empty if the run diverged."""
        progress = self.progress
        if progress.diverged or self.evidence is None:
            return {} if progress.diverged else progress.last
        logs = progress.logs.get(digest_weights(self.model))
        validated = any(name.startswith("val_") for name in logs or ())
        if self.loop.validation is None or validated:
            return logs or progress.last
        fresh = {f"val_{name}": value for name, value in numbers(self.loop.evaluate()).items()}
        return (logs or progress.last) | fresh

    def _resume(self, checkpoint: Checkpoint | None) -> Snapshot | None:
        if checkpoint is None or not checkpoint.path.exists():
            return None
        assert isinstance(self.loop, Loop)
        self.loop.steps(training=True)  # It makes the variables.
        try:
            snapshot = Snapshot.load(checkpoint.path, self.model)
            self.progress = snapshot.restore(self.model)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(
                f"{checkpoint.path} is of another model: {error} Delete it to train that run anew."
            ) from error
        return snapshot

    def _join(self, prefixes: Prefixes) -> Snapshot | None:
        if self.course is None or (snapshot := prefixes.furthest(self.course)) is None:
            return None
        assert isinstance(self.loop, Loop)
        self.loop.steps(training=True)
        try:
            self.progress = snapshot.restore(self.model)
        except ValueError:  # With a momentum of 0, an optimizer has no slot.
            return None
        return snapshot


class _Keeper(keras.callbacks.Callback):
    """Takes up the snapshot that a run starts from, and leaves new ones."""

    def __init__(
        self,
        fit: Fit,
        start: Snapshot | None,
        checkpoint: Checkpoint | None,
        prefixes: Prefixes,
        forks: set[int],
        watch: Callable[[Progress], None],
    ) -> None:
        super().__init__()
        self._fit, self._start, self._checkpoint = fit, start, checkpoint
        self._prefixes, self._watch = prefixes, watch
        self._forks = {step for step in forks if step > fit.progress.step}
        self._saved = time.monotonic()
        self.async_safe = isinstance(fit.loop, StockLoop)

    def next_stop(self, batch: int) -> int | None:
        return min(self._forks) - self._fit.progress.step + batch if self._forks else None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._start and self._start.is_prefix:
            curves = self._fit.progress.curves
            for callback in self._fit.followers:
                for epoch, values in enumerate(zip(*curves.values(), strict=True)):
                    callback.on_epoch_begin(epoch)
                    callback.on_epoch_end(epoch, dict(zip(curves, values, strict=True)))
        elif self._start:
            known.write_states(self._fit.callbacks, self._start)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        start, self._start = self._start, None
        if start and start.is_prefix and start.progress.step % self.params["steps"]:
            start.restore(self.model)  # The epoch had begun already: undo its second beginning.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch + 1 != self.params["steps"]:
            self._fork()
            self._watch(self._fit.progress)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fork()
        fit, checkpoint = self._fit, self._checkpoint
        due = checkpoint and time.monotonic() - self._saved >= checkpoint.seconds
        if checkpoint and due and not self.model.stop_training:
            counters, weights = known.read_states(fit.callbacks)
            state = Snapshot.take(self.model, fit.progress)
            state = dataclasses.replace(state, arrays=state.arrays | weights, callbacks=counters)
            state.save(checkpoint.path)
            self._saved = time.monotonic()
        self._watch(fit.progress)

    def _fork(self) -> None:
        course, progress = self._fit.course, self._fit.progress
        if course and progress.step in self._forks and not progress.diverged:
            self._forks.remove(progress.step)
            self._prefixes.leave(course, Snapshot.take(self.model, progress, is_prefix=True))
