"""Keeps optimizers' schedules in step with the epochs and batches of `fit`."""

import warnings
from typing import Any

import keras

from keras_demon.callbacks.base import OptimizerCallback
from keras_demon.checks import MAX_STEPS
from keras_demon.hyperparameters.clock import Clock, Epoch
from keras_demon.optimizer import Optimizer

# While an epoch is counted, a warm-up runs as if this many batches of it were still to come.
_GUESSED_REST = 100


class HorizonCallback(OptimizerCallback):
    """An epoch of unknown length is counted. Until it ends it is taken to be all but endless."""

    def __init__(self, optimizers: Any = None) -> None:
        super().__init__(optimizers)
        self._starts: list[tuple[Clock, int]] = []  # The step at this epoch's first batch.
        self._warming: list[Clock] = []
        self._next_check = self._check_interval = 1

    @property
    def steered(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if optimizer.needs_horizon]

    def place(self, optimizer: Optimizer, epoch: int) -> tuple[int | None, int]:
        """The epochs of the decay before this one (None if it has yet to start), and in all."""
        raise NotImplementedError

    def continues(self, epoch: int, done: int | None) -> bool:
        """Whether this epoch belongs to the same run as the optimizer's last."""
        return epoch > 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._starts, self._warming = [], []
        self._next_check = self._check_interval = 1
        for optimizer in self.steered:
            self._begin(optimizer, epoch, *self.place(optimizer, epoch))
        if not self._may_drift():
            self._starts = []

    def _begin(self, optimizer: Optimizer, epoch: int, done: int | None, length: int) -> None:
        clock = optimizer.clock
        counted = _counted_steps(clock) if self.continues(epoch, done) else 0
        steps = self.params.get("steps") or counted
        if not steps and clock.given_horizon and done is not None:
            return  # There is nothing to count for, and nothing to check it against.
        self._check_steps(optimizer, steps, length, is_last=done == length - 1)
        clock.epoch = Epoch(epoch, done or 0, length, steps)
        clock.set_horizon(length * _steps_or_endless(clock.epoch))
        if done is None and steps:
            clock.hold()
            return
        clock.move_to(start := _first_step(clock.epoch))
        self._starts.append((clock, start))
        if not steps and done == 0 and optimizer.hyperparameters.warms_up:
            self._warming.append(clock)

    def _check_steps(self, optimizer: Optimizer, steps: int, length: int, is_last: bool) -> None:
        given = optimizer.clock.given_horizon
        if (is_last or given) and not steps:
            raise ValueError(
                f"{type(self).__name__} cannot tell how long this run is: the data set's length "
                "is unknown, and there is no earlier epoch to count. Pass `steps_per_epoch` to "
                "`fit`, or give a tf.data.Dataset its length with "
                "`dataset.apply(tf.data.experimental.assert_cardinality(batches))`, or drop this "
                "callback and construct the optimizer with `total_steps`."
            )
        if given not in (None, length * steps):
            raise ValueError(
                f"Optimizer {optimizer.name!r} was given total_steps={given}, but "
                f"{type(self).__name__} makes it {length * steps} ({length} epochs of {steps} "
                "steps). Drop one of the two."
            )

    def _may_drift(self) -> bool:
        """Loss scaling skips steps, and a train step of one's own may apply any number of times."""
        step = getattr(getattr(self.model, "train_step", None), "__func__", None)
        optimizer = getattr(self.model, "optimizer", None)
        return step is not keras.Model.train_step or hasattr(optimizer, "inner_optimizer")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._warming:
            self.sync()
            for clock in self._warming:
                clock.set_horizon(min(clock.epoch.length * (batch + _GUESSED_REST), MAX_STEPS))
        # Looking stalls the device, so look ever more rarely for as long as all is well.
        if not self._starts or batch < self._next_check:
            return
        self.sync()
        drifted = [(clock, start) for clock, start in self._starts if clock.step != start + batch]
        for clock, start in drifted:
            clock.move_to(start + batch)
        self._check_interval = 1 if drifted else 4 * self._check_interval
        self._next_check = batch + self._check_interval

    def next_stop(self, batch: int) -> int | None:
        """For a loop that runs many batches at a time: the next that this must be called for."""
        if self._warming:
            return batch + _GUESSED_REST // 10
        return self._next_check if self._starts else None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self.steered:
            optimizer.clock.epoch.has_ended = True

    def goal(self, optimizer: Optimizer) -> float:
        """The share of the horizon that this call of `fit` was to reach."""
        return 1.0

    def on_train_end(self, logs: Any = None) -> None:
        for optimizer in self.steered:
            clock = optimizer.clock
            if clock.epoch.length and not clock.epoch.steps:  # It ended with the counted epoch.
                clock.epoch.steps = _counted_steps(clock)
                clock.set_horizon(clock.epoch.length * clock.epoch.steps)
                clock.move_to((clock.epoch.done + 1) * clock.epoch.steps)
            step, horizon = clock.step, optimizer.total_steps
            if horizon and step / horizon < self.goal(optimizer) - 0.005:
                warnings.warn(
                    f"Training stopped after {step / horizon:.0%} of the schedule of "
                    f"{optimizer.name!r} ({step} of {horizon} steps), and Demon gains most at the "
                    "very end. To stop when validation stalls, use keras_demon.DemonOnPlateau.",
                    stacklevel=2,
                )


def _steps_or_endless(epoch: Epoch) -> int:
    return epoch.steps or MAX_STEPS // (2 * max(epoch.length, epoch.done + 1))


def _first_step(epoch: Epoch) -> int:
    return epoch.done * _steps_or_endless(epoch)


def _counted_steps(clock: Clock) -> int:
    """The length of the last epoch, or 0 if there was none."""
    last = clock.epoch
    return last.steps or (last.length and max(clock.step - _first_step(last), 1))
