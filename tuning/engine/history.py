"""What a call of `fit` has done so far."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

import keras_demon
from tuning.loop.digests import as_array, digest_values


@dataclass
class Progress:
    """`curves` has a value per finished epoch, and `logs` an epoch's by a digest of its weights."""

    step: int = 0
    epochs: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    logs: dict[str, dict[str, float]] = field(default_factory=dict)
    diverged: bool = False
    seconds: float = 0.0
    epoch_seconds: list[float] = field(default_factory=list)
    planned_steps: int | None = None

    def add_epoch(self, logs: Mapping[str, float]) -> None:
        self.epochs += 1
        self.epoch_seconds.append(round(self.seconds, 3))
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
    arrays = {name: as_array(value) for name, value in logs.items()}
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
        foreseen: Each hyperparameter's value at each step, as far as it is known. That is quicker
            than asking the optimizer.
    """

    def __init__(
        self,
        progress: Progress,
        vital: Collection[str],
        tracks_weights: bool,
        foreseen: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self.progress, self._vital, self._tracks_weights = progress, vital, tracks_weights
        self._foreseen = foreseen
        # True under Keras's own loop, which then need not wait for each loss.
        self.async_safe = False
        self._began = time.perf_counter() - progress.seconds
        self._epoch_start = 0
        self._validated: str | None = None
        self._schedule: dict[str, float] = {}

    def next_stop(self, batch: int) -> int | None:
        return None if self._foresees(batch) else self.params["steps"] and self.params["steps"] - 1

    def _foresees(self, batch: int) -> bool:
        """Whether the values at this epoch's last step are known."""
        end = self.progress.step - batch + (self.params["steps"] or math.inf)
        return bool(end <= len(self._foreseen.get("learning_rate", ())))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start, self._validated, self._schedule = -1, None, {}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._epoch_start < 0:
            self._epoch_start = self.progress.step - batch
        steps = self.params["steps"] or 1
        stride = self._model.steps_per_execution if self.async_safe else 1
        if self._foresees(batch):
            last = {k: v[self._epoch_start + steps - 1] for k, v in self._foreseen.items()}
            self._schedule = _as_curves(last, self._model.optimizer.momentum_name)
        elif batch + stride >= steps > batch:
            self._schedule = rate_and_momentum(self.model.optimizer)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Under `steps_per_execution`, Keras counts the last execution as a whole one.
        limit = (self.async_safe and self.params["steps"]) or batch + 1
        self.progress.step = max(self.progress.step, self._epoch_start + min(batch + 1, limit))
        self.progress.seconds = time.perf_counter() - self._began
        self._check(logs, ["loss"])

    def on_test_begin(self, logs: Any = None) -> None:
        if self._tracks_weights:
            self._validated = digest_weights(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = numbers(logs)
        self._check(figures, ["loss", *self._vital])
        self.progress.seconds = time.perf_counter() - self._began
        if not self.progress.diverged:
            self.progress.add_epoch(figures | self._schedule)
            if self._tracks_weights:
                self.progress.logs[self._validated or digest_weights(self.model)] = figures

    def _check(self, logs: Mapping[str, Any], names: Collection[str]) -> None:
        if not all(np.isfinite(logs[name]).all() for name in names if name in logs):
            self.progress.diverged = self._model.stop_training = True


def rate_and_momentum(optimizer: Any) -> dict[str, float]:
    """The values for the next step, named as curves are."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, keras_demon.Optimizer):
        return _as_curves(optimizer.current_values(), optimizer.momentum_name)
    if not isinstance(optimizer, keras.optimizers.Optimizer) or hasattr(optimizer, "optimizers"):
        return {}
    name = next(
        (x for x in ("momentum", "beta_1") if isinstance(vars(optimizer).get(x), float)), ""
    )
    values = {"learning_rate": keras.ops.convert_to_numpy(optimizer.learning_rate)}
    return _as_curves(values | ({name: vars(optimizer)[name]} if name else {}), name)


def _as_curves(values: Mapping[str, Any], momentum_name: str | None) -> dict[str, float]:
    """Of AggMo's momenta, the largest. By way of text, a float32's 0.9 stays 0.9."""
    momenta = [x for name, x in values.items() if momentum_name and name.startswith(momentum_name)]
    curves = {"learning_rate": values["learning_rate"]} | ({"momentum": momenta} if momenta else {})
    return {name: float(str(np.max(value))) for name, value in curves.items()}
