"""Muon, and Muon with decaying momentum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_demon.checks import BELOW_ONE, MOMENTUM, NON_NEGATIVE, check_choice, check_count
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizers.demon_adam import DemonAdam
from keras_demon.optimizers.matrix import MatrixOptimizer
from keras_demon.optimizers.moments import average, bias_correction, moment_slots, summable
from keras_demon.optimizers.views import View, transposed
from keras_demon.registry import register
from keras_demon.rule import Rule, Slots, Values
from keras_demon.tensors import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Jordan et al.'s quintic.
_RMS, _STEPS = 0.2, 5


def orthogonalised(x: Tensor, steps: int) -> Tensor:
    """`x` with its singular values brought near 1, by Newton-Schulz iterations."""
    rows, columns = x.shape[-2:]
    tall, side = rows > columns, min(rows, columns)
    x = x * (1 / (ops.sqrt(ops.sum(x * x, axis=(-2, -1), keepdims=True)) + 1e-7))
    # A long matrix is cheaper to iterate through its small Gram matrix. Each iteration multiplies
    # that one's rounding errors by 12, so that a GPU's precision allows three at a time.
    at_once = 3 if max(rows, columns) > 1.5 * side else 1
    constant = _A * ops.eye(side, dtype=x.dtype)

    def factor_for(gram: Tensor) -> Tensor:
        return constant + _B * gram + _C * (gram @ gram)

    while steps:
        gram = transposed(x) @ x if tall else x @ transposed(x)
        product = factor = factor_for(gram)
        count = steps % at_once or at_once
        for _ in range(count - 1):
            gram = factor @ gram @ factor
            factor = factor_for(gram)
            product = product @ factor if tall else factor @ product
        x, steps = x @ product if tall else product @ x, steps - count
    return x


@dataclass(frozen=True)
class _Orthogonal(Rule):
    view: View
    steps: int = _STEPS
    nesterov: bool = True
    stacks = True

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        g = summable(g)
        m = g + h.matrix_momentum * slots["momentum"]
        ahead = g + h.matrix_momentum * m if self.nesterov else m
        direction = self.view.back(orthogonalised(self.view.of(ahead), self.steps))
        return w - h.matrix_rate * math.sqrt(max(self.view.shape[-2:])) * direction, {"momentum": m}


@register("muon")
class Muon(MatrixOptimizer):
    """`keras.optimizers.Muon`, for convolutions and attention too. It takes AdamW's rates.

        m = g + momentum * m
        w -= learning_rate * rms_rate * sqrt(max(fan_in, fan_out)) * orthogonalise(g + momentum * m)

    Biases, norms, embeddings and the output layer get AdamW: see `matrix_shapes`.

    Args:
        exclude_layers: Patterns in the paths of more weights that get AdamW.
        adam_lr_ratio: AdamW's rate over `learning_rate`.

    >>> model.compile(keras_demon.Muon(keras_demon.schedules.Linear(3e-3)), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    """

    momentum = Hyperparameter(MOMENTUM)
    adam_beta_1 = Hyperparameter(MOMENTUM)
    adam_beta_2 = Hyperparameter(BELOW_ONE)
    adam_lr_ratio = Hyperparameter(NON_NEGATIVE)
    epsilon = Hyperparameter(NON_NEGATIVE)
    rms_rate = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    momentum_name = "momentum"
    options = (*MatrixOptimizer.options, "nesterov", "ns_steps")
    takes_output_layer = False

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        adam_beta_1: Any = 0.9,
        adam_beta_2: Any = 0.999,
        *,
        momentum: Any = 0.95,
        epsilon: Any = 1e-7,
        weight_decay: Any = 0.004,
        nesterov: bool = True,
        ns_steps: int = _STEPS,
        rms_rate: Any = _RMS,
        adam_lr_ratio: Any = 1.0,
        exclude_layers: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(exclude_layers, list | tuple | None):
            raise ValueError(
                f"`exclude_layers` must be a list. Received: exclude_layers={exclude_layers!r}"
            )
        if exclude_layers:
            kwargs["matrices"] = dict.fromkeys(exclude_layers, 0) | (kwargs.get("matrices") or {})
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)
        self.momentum, self.adam_beta_1, self.adam_beta_2 = momentum, adam_beta_1, adam_beta_2
        self.epsilon, self.rms_rate, self.adam_lr_ratio = epsilon, rms_rate, adam_lr_ratio
        self.nesterov = check_choice("nesterov", nesterov)
        self.ns_steps = check_count("ns_steps", ns_steps)

    def matrix_rule(self, view: View) -> Rule:
        return _Orthogonal(view, self.ns_steps, self.nesterov)

    def slots(self) -> dict[str, float]:
        return moment_slots(amsgrad=False)

    def prepare(self, h: Values) -> None:
        super().prepare(h)
        h.matrix_rate, h.matrix_momentum = h.learning_rate * h.rms_rate, h.momentum
        correction = bias_correction(h.adam_beta_1, h.adam_beta_2, h)
        h.corrected_rate = h.learning_rate * h.adam_lr_ratio * correction

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = average(slots["momentum"], g, h.adam_beta_1)
        square = average(slots["square"], g * g, h.adam_beta_2)
        w = w - h.corrected_rate * (m / (ops.sqrt(square) + h.epsilon))
        return w, {"momentum": m, "square": square}


@register("demon-muon")
class DemonMuon(MatrixOptimizer, DemonAdam):
    """Muon whose momentum decays over the run. It has the arguments and the rates of `DemonAdam`.

    An orthogonalised matrix has one size, so the step is scaled by the sum that the momentum
    would have. With `beta` on Demon's schedule:

        m = g + beta * m
        size = learning_rate / (1 - beta) * 0.2 * sqrt(max(fan_in, fan_out))
        w -= size * orthogonalise(g + beta * m)

    Biases, norms, embeddings and the output layer get `DemonAdam`: see `matrix_shapes`.

    >>> model.compile(keras_demon.DemonMuon(), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    """

    elementwise = True
    options = (*MatrixOptimizer.options, *DemonAdam.options)
    takes_output_layer = False

    def __init__(
        self,
        learning_rate: Any = 3e-4,
        beta_1: float = 0.9,
        beta_2: Any = 0.99,
        epsilon: Any = 1e-8,
        *,
        delay: float = 0.5,
        warmup_steps: Any = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, delay=delay, warmup_steps=warmup_steps, **kwargs
        )

    def matrix_rule(self, view: View) -> Rule:
        return _Orthogonal(view)

    def prepare(self, h: Values) -> None:
        super().prepare(h)
        h.matrix_rate, h.matrix_momentum = _RMS * h.learning_rate / (1 - h.beta_1), h.beta_1
