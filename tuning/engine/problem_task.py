"""The task of training a zoo problem with settings: what `train`, `tune` and `reproduce` plan."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from model_zoo.splits import rows, size
from tuning import storage
from tuning.engine import evidence
from tuning.engine.fit import Fit
from tuning.engine.history import History, digest_weights
from tuning.engine.prefixes import Course
from tuning.engine.trial import Outcome, Trial
from tuning.loop import randomness
from tuning.loop.devices import Devices, environment
from tuning.loop.epochs import Loop, backend_steps
from tuning.loop.feeds import Arrays
from tuning.loop.programs import Programs
from tuning.settings import Settings, families, optimizers, problems

# The "train" curve is the metric on about this many training examples.
TRAIN_SAMPLE = 1000
# Processes in a cluster must all stop at the same steps.
_DISTRIBUTED_BURST = 50


class ProblemTask:
    """One problem's data at one batch size.

    Attributes:
        inputs: A digest of the data, and of the file that defines a user's problem.
        variant: What else tells a user's problem from the one that a folder first saw.
        finish: Gets a completed run's model, and returns more figures.
    """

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
        self.metric, self.maximize = self.problem.metric, self.problem.maximize
        self.splits = self.problem.load(
            data_dir, holdout=holdout, limit=limit, batch_size=batch_size
        )
        self.steps_per_epoch = math.ceil(size(self.splits.train) / batch_size)
        self._batch_size, self._holdout, self._limit = batch_size, holdout, limit
        self._is_users, self._devices = ":" in reference, devices or Devices()
        named = {"validation": self.splits.validation, "test": self.splits.test}
        held_out = {name: split for name, split in named.items() if split is not None}
        self._scored = {"train": self._train_sample(), **held_out}
        data = storage.digest_arrays([self.splits.train, held_out])
        self.inputs = storage.digest([data, limit, problems.source_digest(reference)])
        self.variant = ""
        self.finish: Callable[[keras.Model], dict[str, float]] = lambda model: {}
        self.programs = Programs()

    def settings(self, trial: Trial) -> Settings:
        return trial.settings

    def key(self, trial: Trial, _: object = None) -> str:
        return families.run_key(trial.settings, trial.seed, self.inputs + self.variant)

    def variant_among(self, seen: dict[str, str]) -> str:
        """Empty if a user's problem behaves as it did when first `seen`, which this notes.

        Its model and score may come from other modules, or from files of weights.
        """
        if not self._is_users:
            return ""
        loop = self.loop(keras.optimizers.SGD(), seed=0, devices=Devices())
        score = self.problem.evaluate(loop.model, self._scored["train"])
        trace = evidence.trace(loop, True, loop.train.sample())
        behaviour = storage.digest([digest_weights(loop.model), trace.digest, f"{score:.4g}"])
        where = [environment()[name] for name in ("backend", "keras", "accelerators")]
        first = seen.setdefault(storage.digest([self.problem.name, self.inputs, where]), behaviour)
        return "" if behaviour == first else behaviour

    def perform(self, trial: Trial, train: Callable[[Fit], History]) -> Outcome:
        settings = trial.settings
        total_steps = settings["epochs"] * self.steps_per_epoch
        loop = self.loop(optimizers.make(settings, total_steps), trial.seed, "l2" not in settings)
        plateau = [each] if (each := self._plateau(settings)) else []
        model = loop.model
        measure = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: self.problem.start_epoch(model),
            on_epoch_end=lambda _, logs: logs.update(self.evaluate(model, logs["loss"])),
        )
        # A skipped step of the loss scaler would put the schedules out of step.
        shares = not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        fit = Fit(
            loop=loop,
            epochs=settings["epochs"],
            callbacks=[measure, *plateau],
            course=self.course(settings, trial.seed) if shares else None,
            later=[self.course(each, trial.seed) for each in trial.later],
            followers=plateau,
            vital=self._scored,
        )
        scores = train(fit).scores
        details = {
            "limit": self._limit,
            "holdout": self._holdout,
            "shortened": settings["epochs"] not in self.problem.epochs,
            "inputs": self.inputs + self.variant,
            "final": self.finish(model) if scores else {},
            "environment": environment() | {"devices": self._devices.count},
        }
        return Outcome(
            validation=scores.get("validation"), test=scores.get("test"), details=details
        )

    def loop(
        self, optimizer: Any, seed: int, l2: bool = True, devices: Devices | None = None
    ) -> Loop:
        config = optimizer.get_config()

        def build(optimizer: Any) -> keras.Model:
            randomness.set_seed(seed)
            model = self.problem.build(optimizer, self.splits, batch_size=self._batch_size, l2=l2)
            self.programs.note_garbage(model)
            return model

        several = (devices or self._devices).steps
        steps = several and several(lambda: build(type(optimizer).from_config(config)))
        return Loop(
            build(optimizer),
            Arrays(self.splits.train, self._batch_size, self.problem.shuffle),
            kept=self.programs,
            make_steps=steps or backend_steps,
            burst=_DISTRIBUTED_BURST if several else None,
        )

    def evaluate(self, model: keras.Model, loss: float = 0.0) -> dict[str, float]:
        if not math.isfinite(loss):
            return dict.fromkeys(self._scored, math.nan)
        return {name: self.problem.evaluate(model, x) for name, x in self._scored.items()}

    def course(self, settings: Settings, seed: int) -> Course:
        values = _foreseeable_values(json.dumps(settings), self.steps_per_epoch)
        family = [families.family_of(settings), seed, self.inputs, self.variant]
        return Course(storage.digest(family), values)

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


@functools.lru_cache(maxsize=families.MAX_FAMILY)
def _foreseeable_values(text: str, steps_per_epoch: int) -> dict[str, np.ndarray]:
    settings = json.loads(text)
    total_steps, plateau = settings["epochs"] * steps_per_epoch, optimizers.plateau(settings)
    # The first epoch sets the best score, and only then can patience run out.
    steps = total_steps if plateau is None else (plateau.patience + 1) * steps_per_epoch
    preview = optimizers.make(settings, total_steps).preview(total_steps)
    return {name: values[:steps] for name, values in preview.items()}
