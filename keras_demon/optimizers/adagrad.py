"""AdaGrad."""

from typing import Any, ClassVar

from keras_demon.checks import NON_NEGATIVE, check_choice
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import root
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("adagrad")
class Adagrad(Optimizer):
    """`keras.optimizers.Adagrad`, with schedules, and right where an embedding row occurs twice.

        s += g**2                                # from initial_accumulator_value
        w -= learning_rate * g / sqrt(s + epsilon)

    `epsilon_inside_root=False` divides by `sqrt(s) + epsilon`, as Torch does. Steps shrink by
    themselves, so try high rates: 0.01 to 0.5. The presets are Table 3 of Wilson et al.

    >>> keras_demon.get("adagrad", preset="torch", learning_rate=0.01).epsilon
    1e-10
    """

    epsilon = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    options = ("initial_accumulator_value", "epsilon_inside_root")
    presets: ClassVar = {
        "torch": {"initial_accumulator_value": 0, "epsilon": 1e-10, "epsilon_inside_root": False},
        "tensorflow": {"initial_accumulator_value": 0.1, "epsilon": 0},
        "dynet": {"initial_accumulator_value": 0, "epsilon": 1e-20},
    }

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        initial_accumulator_value: float = 0.1,
        epsilon: Any = 1e-7,
        *,
        epsilon_inside_root: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.epsilon = epsilon
        self.initial_accumulator_value = NON_NEGATIVE.check(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.epsilon_inside_root = check_choice("epsilon_inside_root", epsilon_inside_root)

    def slots(self) -> dict[str, float]:
        return {"square": self.initial_accumulator_value}

    def rests(self) -> bool:
        return True

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        square = slots["square"] + g * g
        size = root(square, h.epsilon, self.epsilon_inside_root)
        return w - h.learning_rate * (g / size), {"square": square}
