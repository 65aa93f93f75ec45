"""What a call of `fit` has done so far."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

import keras_demon
from tuning.loop.digests import digest_values


@dataclass
class Progress:
    """`curves` has a value per finished epoch, and `logs` an epoch's by a digest of its weights."""

    step: int = 0
    epochs: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    logs: dict[str, dict[str, float]] = field(default_factory=dict)
    diverged: bool = False
    seconds: float = 0.0

    def add_epoch(self, logs: Mapping[str, float]) -> None:
        self.epochs += 1
        for name, value in logs.items():
            self.curves.setdefault(name, []).append(value)

    @property
    def last(self) -> dict[str, float]:
        return {name: curve[-1] for name, curve in self.curves.items() if curve}


class History(keras.callbacks.History):
    """What `fit` returns in a trial. `scores` are those of the weights that it left."""

    def __init__(self, curves: Mapping[str, Any] = {}, scores: Mapping[str, float] = {}) -> None:
        super().__init__()
        self.history = {name: list(curve) for name, curve in curves.items()}
        self.epoch = list(range(max(map(len, curves.values()), default=0)))
        self.scores = dict(scores)

    def on_train_begin(self, logs: Any = None) -> None:
        """A resumed run keeps its earlier epochs."""


def numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    """A metric with a value per class has no single curve: its mean stands for it."""
    tensors = {k: keras.ops.convert_to_numpy(v) for k, v in logs.items() if keras.ops.is_tensor(v)}
    arrays = {name: np.asarray(tensors.get(name, value)) for name, value in logs.items()}
    return {
        name: float(x.mean()) for name, x in arrays.items() if x.dtype.kind in "biufV" and x.size
    }


def digest_weights(model: keras.Model) -> str:
    return digest_values(model.weights)


class Recorder(keras.callbacks.Callback):
    """Keeps `progress`, and stops a run that diverges. It comes after the user's callbacks.

    Args:
        vital: The figures that, like the loss, are finite unless the run has diverged.
        tracks_weights: Whether to note which weights each epoch's figures are of.
    """

    def __init__(self, progress: Progress, vital: Collection[str], tracks_weights: bool) -> None:
        super().__init__()
        self.progress, self._vital, self._tracks_weights = progress, vital, tracks_weights
        self._began = time.perf_counter() - progress.seconds
        self._epoch_start = 0
        self._validated: str | None = None
        self._schedule: dict[str, float] = {}

    def next_stop(self, batch: int) -> int | None:
        return self.params["steps"] and self.params["steps"] - 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start, self._validated, self._schedule = -1, None, {}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._epoch_start < 0:
            self._epoch_start = self.progress.step - batch
        steps = self.params["steps"] or 1
        stride = self._model.steps_per_execution if self.async_safe else 1
        if batch + stride >= steps > batch:
            self._schedule = rate_and_momentum(self.model.optimizer)

    async_safe = False  # True under Keras's own loop, which then need not wait for each loss.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Under `steps_per_execution`, Keras counts the last execution as a whole one.
        limit = self.params["steps"] if self.async_safe and self.params["steps"] else math.inf
        self.progress.step = max(self.progress.step, self._epoch_start + min(batch + 1, limit))
        self.progress.seconds = time.perf_counter() - self._began
        self._check(logs, ["loss"])

    def on_test_begin(self, logs: Any = None) -> None:
        if self._tracks_weights:
            self._validated = self._digest()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = numbers(logs)
        self._check(figures, ["loss", *self._vital])
        self.progress.seconds = time.perf_counter() - self._began
        if not self.progress.diverged:
            self.progress.add_epoch(figures | self._schedule)
            if self._tracks_weights:
                self.progress.logs[self._validated or self._digest()] = figures

    def _digest(self) -> str:
        with keras_demon.evaluating(self.model):
            return digest_weights(self.model)

    def _check(self, logs: Mapping[str, Any], names: Collection[str]) -> None:
        if not all(np.isfinite(logs[name]).all() for name in names if name in logs):
            self.progress.diverged = self._model.stop_training = True


def rate_and_momentum(optimizer: Any) -> dict[str, float]:
    """The values for the next step, named as curves are. Of AggMo's momenta, the largest."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, keras_demon.Optimizer):
        values, prefix = optimizer.current_values(), str(optimizer.momentum_name)
        rate, momenta = values["learning_rate"], [values[k] for k in values if k.startswith(prefix)]
    elif isinstance(optimizer, keras.optimizers.Optimizer) and not hasattr(optimizer, "optimizers"):
        rate = float(str(keras.ops.convert_to_numpy(optimizer.learning_rate)))
        given = (getattr(optimizer, name, None) for name in ("momentum", "beta_1"))
        momenta = [value for value in given if isinstance(value, float)][:1]
    else:
        return {}
    return {"learning_rate": rate} | ({"momentum": max(momenta)} if momenta else {})
