"""The parts that Adam and its relatives share."""

from keras import ops

from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor, dtype_of

# In place of a share of 0, which would make NaN of a square that has overflowed.
NEGLIGIBLE = 1e-25


def average(old: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    return keep * old + (1 - keep) * new


def filled_share(keep: Tensor, h: Values) -> Tensor:
    """The weight that the steps so far have in an average begun at zero: Adam's bias."""
    return 1 - ops.power(keep, h.step)


def bias_correction(beta_1: Tensor, beta_2: Tensor, h: Values) -> Tensor:
    """Adam's, for both moments, as one factor of the rate."""
    return ops.sqrt(filled_share(beta_2, h)) / filled_share(beta_1, h)


def moment_slots(amsgrad: bool) -> dict[str, float]:
    return {"momentum": 0.0, "square": 0.0} | ({"max_square": 0.0} if amsgrad else {})


def second_moment(g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
    """The average of squares to divide by (under AMSGrad, its highest yet), and its slots."""
    square = average(slots["square"], g * g, h.beta_2)
    if "max_square" not in slots:
        return square, {"square": square}
    highest = ops.maximum(slots["max_square"], square)
    return highest, {"square": square, "max_square": highest}


def root(square: Tensor, epsilon: Tensor, epsilon_inside: bool) -> Tensor:
    return ops.sqrt(square + epsilon) if epsilon_inside else ops.sqrt(square) + epsilon


def capped(x: Tensor) -> Tensor:
    """`x`, but low enough that a sum of a hundred million such does not overflow."""
    return ops.minimum(x, _ceiling(x))


def summable(g: Tensor) -> Tensor:
    """`g`, capped on both sides, for a momentum that sums gradients."""
    return ops.maximum(capped(g), -_ceiling(g))


def _ceiling(x: Tensor) -> float:
    return 1e300 if dtype_of(x) == "float64" else 1e30
