"""Decays that a metric drives. Their memory is in the optimizer, so a resume keeps it."""

import math
import warnings
from typing import Any, ClassVar

import numpy as np

from keras_demon.callbacks.base import OptimizerCallback
from keras_demon.callbacks.horizon import HorizonCallback
from keras_demon.checks import NON_NEGATIVE, Interval, check_choice, check_count, suggestion
from keras_demon.hooks import keras_hooks
from keras_demon.optimizer import Optimizer

_UNUSED, _WATCHING, _DECAYING = range(3)


class _PlateauCallback(OptimizerCallback):
    """Counts the epochs since the metric's best value, and calls `on_plateau` after `patience`."""

    row: ClassVar[int]  # Of `optimizer.plateaus`: the phase, the best score, a count of epochs.

    def __init__(
        self, monitor: str, patience: int, mode: str, min_delta: float, optimizers: Any
    ) -> None:
        super().__init__(optimizers)
        self.monitor = monitor
        self.patience = check_count("patience", patience)
        self.mode = check_choice("mode", mode, ("auto", "min", "max"))
        self.min_delta = NON_NEGATIVE.check("min_delta", min_delta)
        self._unjudged_epoch: int | None = None

    def on_plateau(self, epoch: int) -> None:
        raise NotImplementedError

    def recall(self) -> tuple[int, float, int]:
        phase, best, count = self.optimizers[0].plateaus.numpy()[self.row]
        return int(phase), float(best), int(count)

    def remember(self, phase: int, best: float, count: int) -> None:
        for optimizer in self.optimizers:
            rows = np.array(optimizer.plateaus.numpy())
            rows[self.row] = phase, best, count
            optimizer.plateaus.assign(rows)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._unjudged_epoch = epoch
        if epoch == 0 or self.recall()[0] == _UNUSED:
            self.remember(_WATCHING, math.inf, 0)

    def on_test_end(self, logs: Any = None) -> None:
        # Earlier than any `on_epoch_end`, so a backup holds the verdict whatever the order.
        self._judge({f"val_{name}": value for name, value in (logs or {}).items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._judge(logs)
        if self._unjudged_epoch is None:
            return
        self._unjudged_epoch = None
        problem = f"{type(self).__name__} did not find {self.monitor!r} in the epoch's logs."
        if self.monitor.startswith("val_") and not any(key.startswith("val_") for key in logs):
            warnings.warn(f"{problem} Epochs without validation do not count.", stacklevel=2)
        else:
            raise ValueError(f"{problem} {suggestion(self.monitor, logs)}")

    def _judge(self, logs: dict[str, Any]) -> None:
        if self._unjudged_epoch is None or self.monitor not in logs:
            return
        epoch, self._unjudged_epoch = self._unjudged_epoch, None
        phase, best, waited = self.recall()
        if phase != _WATCHING:
            return
        sign = -1 if keras_hooks.higher_is_better(self.model, self.monitor, self.mode) else 1
        score = float(np.float32(sign * float(logs[self.monitor])))
        if score < best - self.min_delta:
            self.remember(_WATCHING, score, 0)
        else:
            self.remember(_WATCHING, best, (waited + 1) % self.patience)
            if waited + 1 >= self.patience:
                self.on_plateau(epoch)


class DecayOnPlateau(_PlateauCallback):
    """Multiplies a hyperparameter by `factor` after `patience` epochs with no new best metric.

    Unlike Keras's `ReduceLROnPlateau`, it carries on after a resume where it left off. Wilson et
    al.'s dev decay is `factor=0.9, patience=1`.

    >>> model.compile(keras_demon.SGD(0.1, momentum=0.9), loss="mse")
    >>> decay = keras_demon.DecayOnPlateau(factor=0.9, patience=1)
    >>> fit = model.fit(x, y, validation_split=0.25, epochs=3, callbacks=[decay], verbose=0)
    """

    row = 0

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 5,
        mode: str = "auto",
        *,
        min_delta: float = 0.0,
        hyperparameter: str = "learning_rate",
        optimizers: Any = None,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta, optimizers)
        self.factor = Interval(0, 1, "()").check("factor", factor)
        self.hyperparameter = hyperparameter

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        name = self.hyperparameter
        for optimizer in self.optimizers:
            if name not in optimizer.hyperparameters or not isinstance(
                optimizer.hyperparameters[name].source, float
            ):
                raise ValueError(
                    f"DecayOnPlateau needs {optimizer.name!r} to have a number as `{name}`."
                )

    def on_plateau(self, epoch: int) -> None:
        for optimizer in self.optimizers:
            # From the variable, as a resumed run must, so that the two agree to the last bit.
            value = float(optimizer.hyperparameters[self.hyperparameter].variable.numpy())
            optimizer.hyperparameters.assign(self.hyperparameter, value * self.factor)


class DemonOnPlateau(_PlateauCallback, HorizonCallback):
    """Demon with no horizon: use it in place of both `FitHorizon` and `EarlyStopping`.

    It holds the momentum until the metric has had no new best for `patience` epochs, runs the
    whole decay over the next `decay_epochs`, and stops training. If the metric never stalls, the
    decay takes the last epochs of `fit`. Leave the optimizer's `delay` at 0.

    >>> model.compile(keras_demon.DemonAdam(1e-2), loss="mse")
    >>> finish = keras_demon.DemonOnPlateau(patience=2, decay_epochs=2)
    >>> fit = model.fit(x, y, validation_split=0.25, epochs=9, callbacks=[finish], verbose=0)
    >>> model.optimizer.beta_1
    0.0
    """

    row = 1

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        decay_epochs: int = 3,
        mode: str = "auto",
        *,
        min_delta: float = 0.0,
        optimizers: Any = None,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta, optimizers)
        self.decay_epochs = check_count("decay_epochs", decay_epochs)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if not self.steered:
            raise ValueError(
                "DemonOnPlateau found no schedule to run. Use DemonSGD or DemonAdam, or give the "
                "optimizer one, such as `momentum=keras_demon.schedules.Demon(0.9)`."
            )
        for optimizer in self.steered:
            holds = self.params["epochs"] > self.decay_epochs and optimizer.hyperparameters.warms_up
            if holds and not optimizer.preview(1)["learning_rate"][0]:
                raise ValueError(
                    f"DemonOnPlateau would hold the learning rate of {optimizer.name!r} at 0, "
                    "the start of its warm-up. Give that a length of its own, as in "
                    "`schedules.Linear(0, peak).over(steps)`."
                )

    def on_plateau(self, epoch: int) -> None:
        self.remember(_DECAYING, math.inf, epoch + 1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        _PlateauCallback.on_epoch_begin(self, epoch, logs)
        if self.recall()[0] == _WATCHING and epoch + self.decay_epochs >= self.params["epochs"]:
            self.on_plateau(epoch - 1)
        HorizonCallback.on_epoch_begin(self, epoch, logs)

    def place(self, optimizer: Optimizer, epoch: int) -> tuple[int | None, int]:
        phase, _, first = self.recall()
        if phase == _WATCHING:
            return None, self.decay_epochs
        return epoch - first, min(self.decay_epochs, self.params["epochs"] - first)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _PlateauCallback.on_epoch_end(self, epoch, logs)
        HorizonCallback.on_epoch_end(self, epoch, logs)
        phase, _, first = self.recall()
        if phase == _DECAYING and epoch + 1 >= first + self.decay_epochs:
            self.model.stop_training = True
