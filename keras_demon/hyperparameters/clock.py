"""An optimizer's place in its run: the step, and the horizon that schedules stretch over."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_demon.checks import MAX_STEPS, check_count
from keras_demon.hooks import keras_hooks
from keras_demon.tensors import Tensor, Variable, working_dtype


class Clock:
    """Counts calls of `apply`. Schedules are at step `calls - start` of `horizon`."""

    def __init__(self, optimizer: Any) -> None:
        self.calls = keras_hooks.apply_counter(optimizer)
        self.start = optimizer.new_variable("horizon_start", 0, "int")
        self.horizon = optimizer.new_variable("horizon", 0, "int")  # 0 stands for none.
        self.given_horizon: int | None = None  # From the user, and not from a callback.
        self.has_horizon = False  # A traced step cannot look at the variable.
        self.is_fresh = True  # No step was taken, and no state restored.

    @property
    def step(self) -> int:
        return max(int(self.calls.numpy()) - int(self.start.numpy()), 0)

    def set_horizon(self, total_steps: int) -> None:
        self.horizon.assign(check_count("total_steps", total_steps))
        self.has_horizon = True

    def notice_horizon(self) -> None:
        """Call after the variables were restored."""
        self.has_horizon, self.is_fresh = bool(self.horizon.numpy()), False

    def move_to(self, step: int) -> None:
        """Put the schedules at `step`. Bias correction and Keras's schedules run on unmoved."""
        self.start.assign(int(self.calls.numpy()) - step)

    def hold(self) -> None:
        """Keep the schedules at step 0 until the next `move_to`."""
        self.start.assign(MAX_STEPS)

    def position(self, read: Callable[[Variable], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The calls so far, the step and the horizon, as floats."""
        calls = read(self.calls)
        step = ops.maximum(calls - read(self.start), 0)
        horizon = ops.maximum(read(self.horizon), 1)
        dtype = working_dtype()
        return ops.cast(calls, dtype), ops.cast(step, dtype), ops.cast(horizon, dtype)
