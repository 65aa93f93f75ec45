"""Epochs, callbacks and divergence, on top of a backend's compiled steps."""

import importlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tuning.loop import keras_internals as hooks

# Takes a step on each row of a matrix of example indices. The number, which rises by one with
# each step, tells the first of them from every other step of every seed.
Steps = Callable[[np.ndarray, int], None]

# How long the device works between two looks at the loss, the progress bar and Ctrl-C.
_BURST_SECONDS = 0.25
# The same in steps, for processes that must all stop at the same ones.
_DISTRIBUTED_BURST = 50


@dataclass
class History:
    """How far a run has come. `curves` has a value per finished epoch."""

    step: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    diverged: bool = False
    seconds: float = 0.0

    def add_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        for name, value in logs.items():
            self.curves.setdefault(name, []).append(float(np.mean(value)))


def to_device(arrays: Any) -> Any:
    """A nest of arrays as tensors, with floats in Keras's default type as `fit` makes them."""

    def convert(array: Any) -> Any:
        if keras.ops.is_tensor(array):
            return array
        array = np.asarray(array)
        if keras.backend.backend() == "tensorflow":
            from tuning.loop.on_tensorflow import shared_tensor

            if (shared := shared_tensor(array)) is not None:
                return shared
        floats = array.dtype.kind == "f"
        return keras.ops.convert_to_tensor(array, keras.config.floatx() if floats else None)

    return keras.tree.map_structure(convert, arrays)


class Loop:
    """Runs a compiled model over `data`, an `(x, y)` or `(x, y, sample_weight)` of arrays.

    Args:
        training: False for a loop that only evaluates.
        steps: Makes `Steps` for several devices, from `(model, data, batch_size, training)`.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        training: bool = True,
        steps: Callable[[keras.Model, Any, int, bool], Steps] | None = None,
    ) -> None:
        data = to_device(data)
        self.model = model
        self._size = len(keras.tree.flatten(data)[0])
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._fixed_burst = _DISTRIBUTED_BURST if steps else None
        self._burst = self._fixed_burst or 1
        self.steps_per_epoch = math.ceil(self._size / batch_size)
        hooks.build_for(model, data, batch_size)
        backend = importlib.import_module(f"tuning.loop.on_{keras.backend.backend()}")
        self._steps = (steps or backend.steps)(model, data, batch_size, training)

    def train(
        self,
        epochs: int,
        seed: int,
        *,
        history: History | None = None,
        measure: Callable[[], dict[str, float]] = dict,
        vital: Collection[str] = (),
        callbacks: Sequence[keras.callbacks.Callback] = (),
        pauses: Collection[int] = (),
    ) -> Iterator[History]:
        """Train, yielding often: at least after each epoch and at each step in `pauses`.

        Args:
            seed: With the epoch's number, it fixes the order of the examples.
            history: Where to go on from, with the model's variables as they were there.
            measure: More figures for an epoch's logs.
            vital: Those of them that, like the loss, are finite unless the run has diverged.
            callbacks: They get the hooks for a run and for an epoch, not those for a batch.
        """
        model, per_epoch = self.model, self.steps_per_epoch
        history = history or History()
        listeners = keras.callbacks.CallbackList(
            [*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=history.add_epoch)],
            model=model,
            epochs=epochs,
            steps=per_epoch,
            verbose=0,
        )
        model.stop_training = False
        listeners.on_train_begin()
        logs: dict[str, float] = {}
        began = time.perf_counter() - history.seconds
        for epoch in range(history.step // per_epoch, epochs):
            start, end = epoch * per_epoch, (epoch + 1) * per_epoch
            if history.step == start:
                model.reset_metrics()
                listeners.on_epoch_begin(epoch)
            order = self._order(seed, epoch)
            while history.step < end and not history.diverged:
                stop = min(
                    [end, history.step + self._burst, *(p for p in pauses if p > history.step)]
                )
                self._run(order, history.step - start, stop - start, (seed << 31) + history.step)
                history.step, history.seconds = stop, time.perf_counter() - began
                history.diverged = not math.isfinite(self._logs()["loss"])
                if stop < end and not history.diverged:
                    yield history
            if not history.diverged:
                logs = self._logs()
                logs |= measure()
                history.diverged = not all(math.isfinite(logs.get(name, 0)) for name in vital)
            if not history.diverged:
                listeners.on_epoch_end(epoch, logs)
            yield history
            if history.diverged or model.stop_training:
                break
        model.optimizer.finalize_variable_values(model.trainable_weights)
        listeners.on_train_end(logs)

    def evaluate(self) -> dict[str, float]:
        """The compiled loss and metrics over the data, for a loop with `training=False`."""
        self.model.reset_metrics()
        self._run(np.arange(self._size, dtype="int32"), 0, self.steps_per_epoch)
        return self._logs()

    def _order(self, seed: int, epoch: int) -> np.ndarray:
        order = np.arange(self._size, dtype="int32")
        return np.random.default_rng([seed, epoch]).permutation(order) if self._shuffle else order

    def _run(self, order: np.ndarray, first: int, stop: int, serial: int = 0) -> None:
        began = time.perf_counter()
        indices = order[first * self._batch_size : stop * self._batch_size]
        whole, short = np.split(indices, [len(indices) - len(indices) % self._batch_size])
        if len(whole):
            self._steps(whole.reshape(-1, self._batch_size), serial)
        if len(short):
            self._steps(short[None], serial + len(whole) // self._batch_size)
        pace = (stop - first) / (time.perf_counter() - began)
        self._burst = self._fixed_burst or math.ceil(pace * _BURST_SECONDS)

    def _logs(self) -> dict[str, float]:
        results = self.model.get_metrics_result()
        # A metric with a value per class has no single curve: its mean stands for it.
        return {name: float(keras.ops.convert_to_numpy(v).mean()) for name, v in results.items()}
