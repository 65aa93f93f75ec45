"""Settings and a seed in, a `Run` out: what `train` does once and `tune` many times."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from model_zoo.splits import rows, size
from tuning import results, storage
from tuning.engine.prefixes import Beginnings
from tuning.loop import History, Loop, Snapshot, to_device
from tuning.loop.devices import Devices, environment
from tuning.loop.programs import Programs
from tuning.settings import Settings, optimizers, problems

# The "train" curve is the metric on about this many training examples.
TRAIN_SAMPLE = 1000


@dataclass(frozen=True)
class Checkpoint:
    """A run resumes from `path`, and saves there after an epoch once `seconds` have passed."""

    path: Path
    seconds: float = 0.0


class Runner:
    """One problem's data at one batch size, and the programs compiled for it."""

    def __init__(
        self,
        reference: str,
        batch_size: int,
        *,
        data_dir: Path | None = None,
        holdout: bool = False,
        limit: int | None = None,
        devices: Devices | None = None,
    ) -> None:
        self.problem = problems.get(reference)
        self.splits = self.problem.load(
            data_dir, holdout=holdout, limit=limit, batch_size=batch_size
        )
        self.steps_per_epoch = math.ceil(size(self.splits.train) / batch_size)
        self.beginnings = Beginnings(self.steps_per_epoch)
        self._batch_size, self._holdout, self._limit = batch_size, holdout, limit
        self._devices = devices or Devices()
        named = {"validation": self.splits.validation, "test": self.splits.test}
        held_out = {name: split for name, split in named.items() if split is not None}
        self._scored = {"train": self._train_sample(), **held_out}
        data = storage.digest_arrays([self.splits.train, held_out])
        self.inputs = storage.digest([data, limit, problems.source_digest(reference)])
        self._data = None
        self._programs: Programs[Loop] = Programs()
        self._initial: dict[int, Snapshot] = {}
        self.model: keras.Model = None  # As the last run left it.

    def run(
        self,
        settings: Settings,
        sources: dict[str, str],
        seed: int,
        *,
        checkpoint: Checkpoint | None = None,
        later: Sequence[Settings] = (),
        watch: Callable[[History], None] = lambda history: None,
    ) -> results.Run:
        """Train. `later` are runs of the same group still to come, which may share a beginning."""
        total_steps = settings["epochs"] * self.steps_per_epoch
        optimizer = optimizers.make(settings, total_steps)
        description = optimizers.describe(optimizer)
        loop = self.start(settings, optimizer, seed)
        model = loop.model
        tuned = model.optimizer if _is_ours(model) else optimizer
        plateau = self._plateau(settings)
        callbacks = [
            keras.callbacks.LambdaCallback(
                on_epoch_begin=lambda *_: self.problem.start_epoch(model)
            ),
            *([plateau] if plateau else []),
        ]
        history = History()
        beginning = self.beginnings.take(settings, seed, later)
        if checkpoint and checkpoint.path.exists():
            history = Snapshot.load(checkpoint.path).restore(_all_state(model))
        elif beginning and beginning.fits(_shared_state(model)):  # Momentum 0 has no slot.
            history = beginning.restore(_shared_state(model))
            if plateau:
                _replay(plateau, model, history)
        forks = self.beginnings.forks(settings, seed, later) if _is_ours(model) else {}

        def measure() -> dict[str, float]:
            preview = self.beginnings.preview(settings)
            used = optimizers.rate_and_momentum(optimizer, preview, history.step - 1)
            if plateau:
                used["learning_rate"] = tuned.current_values()["learning_rate"]
            return self.evaluate() | used

        saved = time.monotonic()
        for _ in loop.train(
            settings["epochs"],
            seed,
            history=history,
            measure=measure,
            vital=self._scored,
            callbacks=callbacks,
            pauses=forks,
        ):
            if not history.diverged:
                if history.step in forks:
                    snapshot = Snapshot.take(_shared_state(model), history)
                    self.beginnings.leave(snapshot, seed, forks[history.step])
                epoch_ended = history.step % self.steps_per_epoch == 0
                if checkpoint and epoch_ended and time.monotonic() - saved >= checkpoint.seconds:
                    Snapshot.take(_all_state(model), history).save(checkpoint.path)
                    saved = time.monotonic()
            watch(history)
        return self._record(settings, sources, seed, history, description)

    def start(self, settings: Settings, optimizer: Any, seed: int) -> Loop:
        """A loop whose model and optimizer are at step 0, compiled only if none like it is."""
        loop = self._programs.get(optimizer.signature())
        if loop is None:
            loop = self._compile(settings, optimizer, seed)
            if _is_ours(loop.model):
                self._initial = {seed: Snapshot.take(loop.model.variables)}
                self._programs.add(optimizer.signature(), loop, loop.model)
        else:
            if seed not in self._initial:
                self._initial = {seed: Snapshot.take(self._build("sgd", seed).variables)}
            self._initial[seed].restore(loop.model.variables)
            loop.model.optimizer.reset()
            loop.model.optimizer.take_hyperparameters(optimizer)
        self.model = loop.model
        return loop

    def evaluate(self) -> dict[str, float]:
        return {
            name: self.problem.evaluate(self.model, split) for name, split in self._scored.items()
        }

    def _compile(self, settings: Settings, optimizer: Any, seed: int) -> Loop:
        def mirror() -> keras.Model:
            return self._build(optimizers.make(settings, optimizer.total_steps), seed)

        if self._data is None:
            self._data = to_device(self.splits.train)
        steps = self._devices.steps and self._devices.steps(mirror)
        model = self._build(optimizer, seed)
        return Loop(model, self._data, self._batch_size, shuffle=self.problem.shuffle, steps=steps)

    def _build(self, optimizer: Any, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        model = self.problem.build(optimizer, self.splits, batch_size=self._batch_size)
        self._programs.note_garbage(model)
        return model

    def _plateau(self, settings: Settings) -> Any:
        # Never the test score: without a validation split, it is the training loss.
        if self.splits.validation is None:
            return optimizers.plateau(settings, "loss")
        return optimizers.plateau(settings, "validation", self.problem.maximize)

    def _train_sample(self) -> Any:
        train = self.splits.train
        if self.problem.shuffle:
            spread = np.random.default_rng(0).permutation(size(train))[:TRAIN_SAMPLE]
            return rows(train, np.sort(spread))
        return rows(train, slice(math.ceil(TRAIN_SAMPLE / self._batch_size) * self._batch_size))

    def _record(
        self,
        settings: Settings,
        sources: dict[str, str],
        seed: int,
        history: History,
        optimizer: dict[str, Any],
    ) -> results.Run:
        last = (
            {} if history.diverged else {name: curve[-1] for name, curve in history.curves.items()}
        )
        return results.Run(
            status=results.DIVERGED if history.diverged else results.COMPLETED,
            validation=last.get("validation"),
            test=last.get("test"),
            metric=self.problem.metric,
            maximize=self.problem.maximize,
            settings=settings,
            seed=seed,
            curves={name: list(curve) for name, curve in history.curves.items()},
            steps=history.step,
            steps_per_epoch=self.steps_per_epoch,
            seconds=round(history.seconds, 3),
            limit=self._limit,
            holdout=self._holdout,
            shortened=settings["epochs"] not in self.problem.epochs,
            sources=sources,
            optimizer=optimizer,
            inputs=self.inputs,
            environment=environment() | {"devices": self._devices.count},
        )


def _is_ours(model: keras.Model) -> bool:
    """False where `compile` wrapped the optimizer to scale the loss; such runs share nothing."""
    return not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


def _all_state(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def _shared_state(model: keras.Model) -> list[keras.Variable]:
    """All but the hyperparameters. A run may fork within an epoch, so the metrics count too."""
    return [*model.variables, *model.metrics_variables, *model.optimizer.state_variables]


def _replay(callback: keras.callbacks.Callback, model: keras.Model, history: History) -> None:
    """Show a callback the epochs that another run trained for this one."""
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    for epoch, values in enumerate(zip(*history.curves.values(), strict=True)):
        callback.on_epoch_end(epoch, dict(zip(history.curves, values, strict=True)))
        callback.on_epoch_begin(epoch + 1)
