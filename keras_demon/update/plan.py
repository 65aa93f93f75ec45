"""All that a step is made from."""

from typing import NamedTuple

from keras_demon.backends.base import Site
from keras_demon.hyperparameters.multipliers import Multipliers
from keras_demon.hyperparameters.values import Hyperparameters
from keras_demon.rule import ModelRule
from keras_demon.update.state import State

# Among a step's values, a flag that is false if the step must change nothing. Mostly it is absent.
GO = "_go"


class Options(NamedTuple):
    """The arguments of every optimizer that are fixed in its program."""

    scale_weight_decay: bool
    use_ema: bool
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None


class Plan(NamedTuple):
    rule: ModelRule
    state: State
    hyperparameters: Hyperparameters
    multipliers: Multipliers
    options: Options

    @property
    def home(self) -> Site:
        """Where the clock and the hyperparameters are."""
        return self.hyperparameters.clock.site
