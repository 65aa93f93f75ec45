"""What is known of callbacks. One that is not known here may do anything, so it is no evidence."""

import copy
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras_tuner
import numpy as np
from keras import callbacks as stock
from keras.callbacks import Callback

import keras_demon
from tuning.engine import history, snapshots
from tuning.engine.history import Progress

_BATCH_HOOKS = [name for name in dir(Callback) if "batch" in name and "predict" not in name]


class BestEpoch(Callback):
    """For a trial's own code, which may return its best epoch's score, or run a loop of its own."""

    def __init__(self, objective: keras_tuner.Objective) -> None:
        super().__init__()
        self._objective = objective
        self.progress = Progress()
        self.best = math.nan
        self.best_weights: list[np.ndarray] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.progress, self.best = Progress(), math.nan

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = history.numbers(logs or {})
        self.progress.add_epoch(figures)
        if self.model is not None and self._objective.has_value(figures):
            score = self._objective.get_value(figures)
            if math.isnan(self.best) or self._objective.better_than(score, self.best):
                with keras_demon.evaluating(self.model):
                    self.best, self.best_weights = score, self.model.get_weights()


_WATCHING = (
    *(stock.CSVLogger, stock.History, stock.ModelCheckpoint, stock.ProgbarLogger),
    *(stock.TensorBoard, stock.TerminateOnNaN, BestEpoch),
)
# What these do follows from their constructor's arguments.
STEERING = (
    *(stock.EarlyStopping, stock.ReduceLROnPlateau, stock.SwapEMAWeights),
    *(stock.LearningRateScheduler, keras_demon.LogHyperparameters),
    *(keras_demon.DecayOnPlateau, keras_demon.DemonOnPlateau, keras_demon.FitHorizon),
)


def _is_unchanged(callback: Callback) -> bool:
    return not any(name.startswith("on_") for name in vars(callback))


def _only_watches(callback: Callback) -> bool:
    logs_hparams = type(callback).__module__.startswith("tensorboard.plugins.hparams")
    return (type(callback) in _WATCHING or logs_hparams) and _is_unchanged(callback)


def is_known(callback: Callback) -> bool:
    return _only_watches(callback) or (type(callback) in STEERING and _is_unchanged(callback))


def needs_each_batch(callback: Callback) -> bool:
    if not is_known(callback):
        hooks = ((getattr(callback, name), getattr(Callback, name)) for name in _BATCH_HOOKS)
        return any(getattr(own, "__func__", None) is not default for own, default in hooks)
    if isinstance(callback, stock.TensorBoard):
        return bool(callback.update_freq != "epoch" or vars(callback).get("_should_trace"))
    return isinstance(callback, stock.ModelCheckpoint) and callback.save_freq != "epoch"


def describe(
    callbacks: Sequence[Callback], epochs: range, optimizer: Any
) -> tuple[list[Any], list[str]]:
    """All that is known to bear on a run, and the names of the callbacks that may do more."""
    acting = [callback for callback in callbacks if not _only_watches(callback)]
    facts: list[Any] = []
    unknown = []
    changing = (stock.LearningRateScheduler, stock.ReduceLROnPlateau, keras_demon.DecayOnPlateau)
    for callback in acting:
        name, known = type(callback).__name__, is_known(callback)
        facts += [name, arguments(callback) if known else None]
        if known and isinstance(callback, stock.LearningRateScheduler):
            rate = history.rate_and_momentum(optimizer).get("learning_rate")
            facts.append(rates := _rates(callback, epochs, rate))
            known = rates is not None and sum(isinstance(x, changing) for x in acting) == 1
        if not known:
            unknown.append(name)
    return facts, unknown


def arguments(callback: Callback) -> dict[str, Any]:
    names = set(inspect.signature(type(callback)).parameters) - {"verbose"}
    given = {name: value for name, value in vars(callback).items() if name in names}
    return {name: repr(x) for name, x in given.items() if isinstance(x, numbers.Real | str | None)}


def _rates(callback: Callback, epochs: range, rate: float | None) -> list[float] | None:
    """What a scheduler sets in each epoch. None if it gives other rates when asked again."""

    def ask() -> list[float]:
        schedule, rates = copy.deepcopy(callback.schedule), [rate or 0.0]
        for epoch in epochs:
            try:
                new = schedule(epoch, rates[-1])
            except TypeError:  # As in Keras: it may take the epoch alone.
                new = schedule(epoch)
            rates.append(float(np.float32(new)))
        return rates

    return first if rate is not None and (first := ask()) == ask() else None


def read_states(callbacks: Sequence[Callback]) -> tuple[list[dict[str, Any]], snapshots.Arrays]:
    """The counters and the best weights that known callbacks keep. Ours use the optimizer."""
    counters: list[dict[str, Any]] = []
    arrays = {}
    for place, callback in enumerate(_stateful(callbacks)):
        held = {k: v.item() if isinstance(v, np.generic) else v for k, v in vars(callback).items()}
        counters.append({k: v for k, v in held.items() if isinstance(v, bool | int | float)})
        for index, weight in enumerate(held.get("best_weights") or ()):
            arrays[f"callback-{place}-{index}"] = snapshots.to_array(weight)
        counters[-1][""] = type(callback).__name__
    return counters, arrays


def write_states(callbacks: Sequence[Callback], snapshot: snapshots.Snapshot) -> None:
    """A callback that only watches may have been added or dropped since."""
    waiting = list(enumerate(snapshot.callbacks))
    for callback in _stateful(callbacks):
        for place, counters in waiting:
            if counters[""] == type(callback).__name__:
                waiting.remove((place, counters))
                given = arguments(callback)
                vars(callback).update({k: v for k, v in counters.items() if k and k not in given})
                if weights := snapshots.without_prefix(f"callback-{place}-", snapshot.arrays):
                    callback.best_weights = [weights[str(i)] for i in range(len(weights))]
                break


def _stateful(callbacks: Sequence[Callback]) -> list[Callback]:
    kinds = (stock.EarlyStopping, stock.ReduceLROnPlateau, stock.ModelCheckpoint)
    return [
        each for each in callbacks if isinstance(each, (*kinds, stock.SwapEMAWeights, BestEpoch))
    ]
