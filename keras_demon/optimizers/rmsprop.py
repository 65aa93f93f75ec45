"""RMSProp."""

from typing import Any, ClassVar

from keras import ops

from keras_demon.checks import BELOW_ONE, MOMENTUM, NON_NEGATIVE, check_choice
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import average, capped, root
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("rmsprop")
class RMSprop(Optimizer):
    """`keras.optimizers.RMSprop`, with schedules, and right where an embedding row occurs twice.

        s = rho * s + (1 - rho) * g**2           # from initial_accumulator_value
        v = momentum * v + learning_rate * g / sqrt(s + epsilon)
        w -= v

    `centered` takes the squared mean gradient off `s`. `epsilon_inside_root=False` divides by
    `sqrt(s) + epsilon`, as Torch does. Try rates from 1e-4 to 5e-3. The presets are Table 3 of
    Wilson et al.

    >>> keras_demon.get("rmsprop", preset="torch", learning_rate=3e-4).rho
    0.99
    """

    rho = Hyperparameter(BELOW_ONE)
    momentum = Hyperparameter(MOMENTUM)
    epsilon = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    momentum_name = "momentum"
    options = ("centered", "initial_accumulator_value", "epsilon_inside_root")
    presets: ClassVar = {
        "torch": {"rho": 0.99, "epsilon": 1e-8, "epsilon_inside_root": False},
        "tensorflow": {"rho": 0.9, "epsilon": 1e-10, "initial_accumulator_value": 1},
    }

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        rho: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-7,
        centered: bool = False,
        *,
        initial_accumulator_value: float = 0.0,
        epsilon_inside_root: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho, self.momentum, self.epsilon = rho, momentum, epsilon
        self.centered = check_choice("centered", centered)
        self.initial_accumulator_value = NON_NEGATIVE.check(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.epsilon_inside_root = check_choice("epsilon_inside_root", epsilon_inside_root)

    def slots(self) -> dict[str, float]:
        slots = {"square": self.initial_accumulator_value} | ({"mean": 0} if self.centered else {})
        return slots if self.hyperparameters["momentum"].source == 0 else slots | {"velocity": 0}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        new = {"square": average(slots["square"], g * g, h.rho)}
        spread = new["square"]
        if self.centered:
            new["mean"] = average(slots["mean"], g, h.rho)
            # Rounding can go below zero.
            spread = ops.relu(spread - capped(new["mean"] * new["mean"]))
        move = h.learning_rate * (g / root(spread, h.epsilon, self.epsilon_inside_root))
        if "velocity" in slots:
            move = new["velocity"] = h.momentum * slots["velocity"] + move
        return w - move, new
