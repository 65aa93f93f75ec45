"""SOAP, and SOAP with decaying momentum: Adam or Demon Adam in the eigenbases of the gradients."""

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from keras import ops

from keras_demon.checks import check_count
from keras_demon.optimizers.adam import Adam
from keras_demon.optimizers.demon_adam import DemonAdam
from keras_demon.optimizers.matrix import MatrixOptimizer
from keras_demon.optimizers.moments import filled_share
from keras_demon.optimizers.views import View, transposed
from keras_demon.registry import register
from keras_demon.rule import Rule, Slot, Slots, Values
from keras_demon.tensors import Tensor

_AXES = {"left": -2, "right": -1}
_LARGEST_GRADIENT = 1e12  # Its square, summed over a matrix, is still a float32.
_LONGEST_STEP = 3  # After a refresh, in steps of a gradient that never changes.


@dataclass(frozen=True)
class _InEigenbasis(Rule):
    """The moments stay in the basis, which spares two of a step's eight products."""

    view: View
    sides: tuple[str, ...]
    period: int
    inner: Rule = field(repr=False)
    stacks = decomposes = True

    def slots(self) -> dict[str, Slot]:
        shape = self.view.shape
        slots = {name: Slot(0.0, lambda _: shape) for name in self.inner.slots()}
        for side in self.sides:
            size = shape[_AXES[side]]
            square = functools.partial(lambda size, _: (*shape[:-2], size, size), size)
            slots[f"{side}_gram"] = Slot(0.0, square)
            slots[f"{side}_basis"] = Slot(np.eye(size, dtype=bool), square)
        return slots

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        g = ops.clip(self.view.of(g), -_LARGEST_GRADIENT, _LARGEST_GRADIENT)
        bases = {side: slots[f"{side}_basis"] for side in self.sides}
        rotated = g * h.has_basis
        for side, basis in bases.items():
            rotated = _into(basis, rotated, side)
        own = Values(**vars(h) | {name: getattr(h, f"basis_{name}") for name in _corrections(h)})
        moments = {name: slots[name] for name in self.inner.slots()}
        change, moments = self.inner.rule(0, rotated, moments, own)
        grams = {}
        for side, basis in bases.items():
            change = _out_of(basis, change, side)
            gram = g @ transposed(g) if side == "left" else transposed(g) @ g
            grams[side] = gram + h.beta_2 * slots[f"{side}_gram"]  # Its scale does not matter.
        bases, moments = h.every(
            self.period,
            functools.partial(_refresh, grams, bases, moments, h.momentum_limit),
            (bases, moments),
            first=lambda: ({side: _eigenvectors(x) for side, x in grams.items()}, moments),
        )
        new = moments | {f"{side}_gram": gram for side, gram in grams.items()}
        return w + self.view.back(change), new | {f"{side}_basis": x for side, x in bases.items()}


def _into(basis: Tensor, x: Tensor, side: str) -> Tensor:
    return transposed(basis) @ x if side == "left" else x @ basis


def _out_of(basis: Tensor, x: Tensor, side: str) -> Tensor:
    return basis @ x if side == "left" else x @ transposed(basis)


def _largest(gram: Tensor) -> Tensor:
    return ops.max(gram, axis=(-2, -1), keepdims=True) + 1e-30


def _eigenvectors(gram: Tensor) -> Tensor:
    """The largest first. The shift helps where most eigenvalues are 0, and changes no vector."""
    shifted = ops.eye(gram.shape[-1], dtype=gram.dtype) - gram / _largest(gram)
    # A diverged run's NaN would make LAPACK raise an error.
    return ops.eigh(ops.where(ops.isnan(shifted), ops.zeros_like(shifted), shifted))[1]


def _refresh(grams: Slots, bases: Slots, moments: Slots, limit: Tensor) -> tuple[Slots, Slots]:
    """One round of power iteration. The momentum turns with the basis, and squares keep theirs."""
    new = {}
    for side, old in bases.items():
        # As rows, which are quicker to sort, and are in LAPACK's order once transposed.
        rows = transposed(old) @ grams[side]
        order = ops.argsort(-ops.sum(transposed(old) * rows, axis=-1), axis=-1)
        rows = _sorted(rows, order, -2) * (1 / _largest(grams[side]))
        new[side] = ops.qr(transposed(rows))[0]
        moments = {
            name: _into(new[side], _out_of(old, x, side), side)
            if name == "momentum"
            else _sorted(x, order, _AXES[side])
            for name, x in moments.items()
        }
    # Over an idle unit's squares, which are near 0, turned momentum could make a step of any size.
    most = limit * ops.sqrt(moments["square"])
    return new, moments | {"momentum": ops.maximum(ops.minimum(moments["momentum"], most), -most)}


def _sorted(x: Tensor, order: Tensor, axis: int) -> Tensor:
    if len(order.shape) == 1:
        return ops.take(x, order, axis + 2)
    return ops.take_along_axis(x, ops.expand_dims(order, -3 - axis), axis)


def _corrections(h: Values) -> list[str]:
    return [name for name in vars(h) if name.startswith("corrected_")]


class _Soap(MatrixOptimizer):
    options: ClassVar[tuple[str, ...]] = (*MatrixOptimizer.options, "precondition_frequency")
    takes_output_layer = True

    def __init__(self, *args: Any, precondition_frequency: int = 10, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precondition_frequency = check_count("precondition_frequency", precondition_frequency)

    def matrix_rule(self, view: View) -> Rule:
        sides = (x for x, axis in _AXES.items() if view.shape[axis] <= self.max_precondition_dim)
        return _InEigenbasis(view, tuple(sides), self.precondition_frequency, self)

    def steady_momentum(self, h: Values) -> Tensor:
        """The momentum of a gradient that is always 1."""
        raise NotImplementedError

    def prepare(self, h: Values) -> None:
        super().prepare(h)
        # A matrix's first gradient only gives it a basis, so its moments are one step younger.
        h.has_basis = ops.minimum(h.step - 1, 1)
        younger = Values(**vars(h) | {"step": h.step - h.has_basis})
        super(MatrixOptimizer, self).prepare(younger)  # Its rate is warmed up already.
        vars(h).update({f"basis_{name}": getattr(younger, name) for name in _corrections(younger)})
        steady_root = ops.sqrt(filled_share(h.beta_2, younger))
        h.momentum_limit = _LONGEST_STEP * self.steady_momentum(younger) / steady_root


@register("soap")
class SOAP(_Soap, Adam):
    """AdamW in the eigenbases of each matrix's gradients (Vyas et al., arXiv 2409.11321).

        L = beta_2 * L + g @ g.T       # with eigenvectors P
        R = beta_2 * R + g.T @ g       # with eigenvectors Q
        w += P @ adam_step(P.T @ g @ Q) @ Q.T

    A matrix's first gradient only fills `L` and `R`. A side that is longer than
    `max_precondition_dim` is not rotated. Biases, norms and embeddings get AdamW: see
    `matrix_shapes`. Unlike the paper's, it clips the momentum at each refresh of the bases, to what
    makes three times a steady gradient's step.

    Args:
        precondition_frequency: The number of updates between two refreshes of the bases.

    >>> model.compile(keras_demon.SOAP(keras_demon.schedules.Linear(3e-3)), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    """

    elementwise = True
    options = (*_Soap.options, *Adam.options)
    presets: ClassVar = {}

    def __init__(
        self,
        learning_rate: Any = 3e-3,
        beta_1: Any = 0.95,
        beta_2: Any = 0.95,
        epsilon: Any = 1e-8,
        *,
        weight_decay: Any = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, weight_decay=weight_decay, **kwargs
        )

    def steady_momentum(self, h: Values) -> Tensor:
        return filled_share(h.beta_1, h)


@register("demon-soap")
class DemonSOAP(_Soap, DemonAdam):
    """`DemonAdam` in the eigenbases that `SOAP` finds, with the same arguments and rates.

    Biases, norms and embeddings get plain `DemonAdam`: see `matrix_shapes`.

    >>> model.compile(keras_demon.DemonSOAP(), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    """

    elementwise = True
    options = (*_Soap.options, *DemonAdam.options)

    def __init__(
        self,
        learning_rate: Any = 3e-4,
        beta_1: float = 0.9,
        beta_2: Any = 0.95,
        epsilon: Any = 1e-8,
        *,
        warmup_steps: Any = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, warmup_steps=warmup_steps, **kwargs
        )

    def steady_momentum(self, h: Values) -> Tensor:
        return 1 / (1 - h.beta_1)
