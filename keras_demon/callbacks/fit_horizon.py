"""Makes one call of `fit` the horizon."""

import warnings
from typing import Any

from keras_demon.callbacks.base import OptimizerCallback
from keras_demon.optimizer import Optimizer


class HorizonCallback(OptimizerCallback):
    """Keeps the optimizers' schedules in step with the batches of `fit`."""

    def __init__(self, optimizers: Any = None) -> None:
        super().__init__(optimizers)
        self._epoch_start: int | None = None  # The step at this epoch's first batch, if decaying.
        self._next_check = self._check_interval = 0

    @property
    def steered(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if optimizer.needs_horizon]

    def count_steps(self, epochs: int) -> int:
        """The batches in so many epochs, checked against any horizon that the user gave."""
        if not self.params.get("steps"):
            raise ValueError(
                f"{type(self).__name__} cannot tell how long this run is: the data set's length "
                "is unknown. Pass `steps_per_epoch` to `fit`, or give a tf.data.Dataset its length "
                "with `dataset.apply(tf.data.experimental.assert_cardinality(batches))`, or drop "
                "this callback and construct the optimizer with `total_steps`."
            )
        steps = epochs * self.params["steps"]
        for optimizer in self.steered:
            if optimizer.clock.given_horizon not in (None, steps):
                raise ValueError(
                    f"Optimizer {optimizer.name!r} was given total_steps="
                    f"{optimizer.clock.given_horizon}, but {type(self).__name__} makes it {steps} "
                    f"({epochs} epochs of {self.params['steps']} steps). Drop one of the two."
                )
        return steps

    def begin_epoch(self, epochs_done: int | None, epochs: int) -> None:
        """Put the schedules `epochs_done` into a horizon of `epochs`. None holds them at 0."""
        self._epoch_start = None
        for optimizer in self.steered:
            optimizer.clock.set_horizon(self.count_steps(epochs))
            if epochs_done is None:
                optimizer.clock.hold()
            else:
                self._epoch_start = epochs_done * self.params["steps"]
                optimizer.clock.move_to(self._epoch_start)
        self._next_check = self._check_interval = 1

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # A clock drifts if loss scaling skips a step, or a train step applies more than once.
        # Looking stalls the device, so look ever more rarely for as long as all is well.
        if self._epoch_start is None or batch < self._next_check:
            return
        step = self._epoch_start + batch
        drifted = [optimizer for optimizer in self.steered if optimizer.clock.step != step]
        for optimizer in drifted:
            optimizer.clock.move_to(step)
        self._check_interval = 1 if drifted else 4 * self._check_interval
        self._next_check = batch + self._check_interval

    def on_train_end(self, logs: Any = None) -> None:
        for optimizer in self.steered:
            step, horizon = optimizer.clock.step, optimizer.total_steps
            if horizon and round(100 * step / horizon) < 100:
                warnings.warn(
                    f"Training stopped after {step / horizon:.0%} of the schedule of "
                    f"{optimizer.name!r} ({step} of {horizon} steps), and Demon gains most at the "
                    "very end. To stop when validation stalls, use keras_demon.DemonOnPlateau.",
                    stacklevel=2,
                )


class FitHorizon(HorizonCallback):
    """Stretches the schedules over this call of `fit`.

    Progress is `(epoch * steps + batch) / (epochs * steps)`, so `initial_epoch` and a restored
    backup continue the decay, and a new `fit` from epoch 0 starts a new one.

    Args:
        optimizers: One optimizer or several. By default, all of ours that the model holds, also
            inside wrappers such as `LossScaleOptimizer`.

    >>> model.compile(keras_demon.DemonAdam(), loss="mse")
    >>> horizon = keras_demon.FitHorizon()
    >>> history = model.fit(x, y, batch_size=8, epochs=3, callbacks=[horizon], verbose=0)
    >>> model.optimizer.total_steps
    12
    """

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.begin_epoch(epoch, self.params["epochs"])
