"""What the Demon optimizers share: the Demon schedule, spelt as three plain arguments."""

from typing import Any, ClassVar

from keras_demon.checks import MOMENTUM
from keras_demon.hyperparameters.declarations import ScheduleField, momentum_schedule
from keras_demon.optimizer import Optimizer
from keras_demon.schedules import Demon


def demon_schedule(name: str, initial: float, final: float, delay: float) -> Demon:
    return Demon(MOMENTUM.check(name, initial), MOMENTUM.check(f"final_{name}", final), delay)


class DemonOptimizer(Optimizer):
    stock_twin: ClassVar[type]  # The Keras optimizer whose tuned rate `from_keras` can convert.
    delay = ScheduleField("delay")

    def get_config(self) -> dict[str, Any]:
        name = str(self.momentum_name)
        decay = momentum_schedule(self)
        spelt_out = {name: decay.initial, f"final_{name}": decay.final, "delay": decay.delay}
        return super().get_config() | spelt_out
