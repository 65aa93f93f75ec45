"""Makes the epochs of one call of `fit`, or of several, the horizon."""

import warnings
from typing import Any

from keras_demon.callbacks.horizon import HorizonCallback
from keras_demon.checks import check_count
from keras_demon.optimizer import Optimizer

_FIX = (
    "For one decay over several calls, give each `keras_demon.FitHorizon(epochs=...)` with the "
    "epochs of them all."
)


class FitHorizon(HorizonCallback):
    """Stretches the schedules over the epochs of this call of `fit`.

    A fresh optimizer starts its decay with the call, whatever `initial_epoch` is. One that has
    trained, or was restored from a backup, carries on from `initial_epoch`, and starts a new decay
    if that is 0. If the data set's length is unknown, the first epoch is counted.

    Args:
        optimizers: One optimizer or several. By default, all of ours that the model holds, also
            inside wrappers such as `LossScaleOptimizer`.
        epochs: Those of the whole run, if it takes several calls. Each then carries on.

    >>> model.compile(keras_demon.DemonAdam(), loss="mse")
    >>> horizon = keras_demon.FitHorizon()
    >>> history = model.fit(x, y, batch_size=8, epochs=3, callbacks=[horizon], verbose=0)
    >>> model.optimizer.total_steps
    12
    """

    def __init__(self, optimizers: Any = None, *, epochs: int | None = None) -> None:
        super().__init__(optimizers)
        self.epochs = None if epochs is None else check_count("epochs", epochs)
        self._origins: dict[int, int] = {}  # This call's number for each decay's first epoch.

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._origins = {}

    def place(self, optimizer: Optimizer, epoch: int) -> tuple[int, int]:
        is_first = id(optimizer) not in self._origins
        if is_first:
            self._origins[id(optimizer)] = epoch - self._epochs_done(optimizer, epoch)
        origin = self._origins[id(optimizer)]
        done, length = epoch - origin, self.epochs or self.params["epochs"] - origin
        if is_first and (
            trouble := self._trouble(optimizer, done, length, self.params["epochs"] - origin)
        ):
            warnings.warn(
                f"The decay of optimizer {optimizer.name!r} {trouble} {_FIX}", stacklevel=2
            )
        return done, length

    def continues(self, epoch: int, done: int | None) -> bool:
        return bool(done)

    def goal(self, optimizer: Optimizer) -> float:
        if self.epochs is None:
            return 1.0
        origin = self._origins.get(id(optimizer), self.params["epochs"])
        return min((self.params["epochs"] - origin) / self.epochs, 1.0)

    def _epochs_done(self, optimizer: Optimizer, epoch: int) -> int:
        """Of the optimizer's decay, before this call."""
        clock, last, steps = optimizer.clock, optimizer.clock.epoch, self.params.get("steps")
        if not int(clock.calls.numpy()) and not (last.length and epoch == last.number + 1):
            is_told = steps and clock.given_horizon == self.params["epochs"] * steps
            return epoch if is_told else 0
        if not last.length:  # It has trained without this callback.
            return epoch or (clock.step // steps if self.epochs and steps else 0)
        if epoch:
            return max(last.done + epoch - last.number, 0)
        done = clock.epochs_done
        is_another_run = done >= last.length and self.epochs != last.length
        return 0 if self.epochs is None or is_another_run else done

    def _trouble(self, optimizer: Optimizer, done: int, length: int, reach: int) -> str | None:
        """What goes wrong if this call runs from `done` to `reach` epochs of `length`."""
        last = optimizer.clock.epoch
        if done < length < reach:
            return f"ends after {length} epochs, but this call of `fit` takes the run to {reach}."
        if self.epochs or not 0 < last.length <= optimizer.clock.epochs_done:
            return None
        if done >= last.length:
            return (
                f"ended with an earlier call of `fit`, and this one winds it back to epoch {done} "
                f"of {length}."
            )
        if length == last.length == 1:
            return "runs from start to end in each call of `fit`, although each is one epoch."
        return None
