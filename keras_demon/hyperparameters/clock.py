"""An optimizer's place in its run: the step, and the horizon that schedules stretch over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from keras_demon.backends.variables import Variables
from keras_demon.checks import MAX_STEPS, check_count
from keras_demon.tensors import Tensor, Variable, dtype_of, working_dtype


class Position(NamedTuple):
    """What schedules go by, as floats. Accumulated batches all count as the first of them."""

    calls: Tensor
    step: Tensor
    horizon: Tensor


@dataclass
class Epoch:
    """The last one that a horizon callback began. With a `length` of 0, there was none."""

    number: int = 0  # As `fit` counts.
    done: int = 0  # The epochs of the decay before it.
    length: int = 0  # The epochs of the decay in all.
    steps: int = 0  # Its batches, or 0 while they are being counted.
    has_ended: bool = False


class Clock:
    """Counts calls of `apply`. Schedules are at step `calls - start` of `horizon`.

    Args:
        window: Gives the number of calls that make one update.
    """

    def __init__(self, calls: Variable, variables: Variables, window: Callable[[], int]) -> None:
        self.calls, self.window = calls, window
        self.start = variables.add("horizon_start", 0, "int")
        self.horizon = variables.add("horizon", 0, "int")  # 0 stands for none.
        self.given_horizon: int | None = None  # From the user, and not from a callback.
        self.has_horizon = False  # A traced step cannot look at the variable.
        self.epoch = Epoch()
        self.site = variables.backend.site_of(calls)
        self._could_wrap = dtype_of(calls) == "int32"

    # On the host.

    @property
    def step(self) -> int:
        return max(int(self.calls.numpy()) - int(self.start.numpy()), 0)

    @property
    def has_updated(self) -> bool:
        return int(self.calls.numpy()) >= self.window()

    @property
    def epochs_done(self) -> int:
        # A backup may be made before the callback hears that the epoch has ended.
        last = self.epoch
        return last.done + (last.has_ended or 0 < (last.done + 1) * last.steps <= self.step)

    def set_horizon(self, total_steps: int | None) -> None:
        self.horizon.assign(0 if total_steps is None else check_count("total_steps", total_steps))
        self.has_horizon = total_steps is not None

    def notice_horizon(self) -> None:
        """Call after the variables were restored."""
        self.has_horizon = bool(self.horizon.numpy())

    def move_to(self, step: int) -> None:
        """Put the schedules at `step`. Bias correction and Keras's schedules run on unmoved."""
        self.start.assign(int(self.calls.numpy()) - step)

    def hold(self) -> None:
        """Keep the schedules at step 0 until the next `move_to`."""
        self.start.assign(MAX_STEPS)

    def reset(self) -> None:
        self.calls.assign(0)
        self.start.assign(0)
        self.set_horizon(self.given_horizon)
        self.epoch = Epoch()

    # In a step, from the variables' values.

    @property
    def variables(self) -> list[Variable]:
        return [self.calls, self.start, self.horizon]

    def position(self, calls: Tensor, start: Tensor, horizon: Tensor) -> Position:
        if self.window() > 1:
            calls = calls - calls % self.window()
        top = ops.minimum(calls, MAX_STEPS + ops.minimum(start, 0)) if self._could_wrap else calls
        counts = calls, ops.maximum(top - start, 0), ops.maximum(horizon, 1)
        return Position(*(ops.cast(count, working_dtype()) for count in counts))

    def updates(self, calls: Tensor) -> Tensor:
        return calls // self.window() if self.window() > 1 else calls

    def ends_window(self, calls: Tensor) -> Tensor:
        return ops.equal(calls % self.window(), self.window() - 1)

    def after(self, calls: Tensor) -> Tensor:
        """The next count. In 32 bits it goes round the last window, and never wraps."""
        if not self._could_wrap:
            return calls + 1
        return calls + ops.where(calls < MAX_STEPS, 1, 1 - self.window())
