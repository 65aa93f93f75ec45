"""Compiled programs, kept in bounded memory for the later models whose trace is the same."""

import contextlib
import gc
import math
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import keras

import keras_demon
from tuning.loop import descriptions

MAX_PROGRAMS = 32
MAX_BYTES = 2 << 30
_GARBAGE_BYTES = 64 << 20
_MODEL_OVERHEAD_BYTES = 2 << 20

_signed: weakref.WeakKeyDictionary[keras_demon.Optimizer, bool] = weakref.WeakKeyDictionary()


class Trace(NamedTuple):
    """What a step computes.

    Attributes:
        digest: Of its operations and constants, and of what it reads outside the model and its
            optimizers. None if it calls back into Python.
        is_closed: It has no state but the model's and its optimizers'.
    """

    digest: str | None
    is_closed: bool = False


class Programs:
    """The most recently used."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Any, int]] = {}
        self._garbage = 0
        self.compiled = 0

    def get(self, key: Hashable) -> Any:
        if key not in self._kept:
            return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def add(self, key: Hashable | None, program: Any, model: keras.Model) -> None:
        """Count a new program, and keep it if it has a key."""
        self.compiled += 1
        if key is None:
            return
        self._kept[key] = program, _bytes(model)
        # A model's training and test programs must both stay, whatever their size.
        while len(self._kept) > 4 and (
            len(self._kept) > MAX_PROGRAMS
            or sum(size for _, size in self._kept.values()) > MAX_BYTES
        ):
            del self._kept[next(iter(self._kept))]
            self._garbage += _GARBAGE_BYTES // 4

    def note_garbage(self, model: keras.Model) -> None:
        """Call this for each model built. Python's collector does not see how big a tensor is,
        and a full collection costs more than a short trial, so it runs when enough has piled up."""
        if self._garbage >= _GARBAGE_BYTES:
            gc.collect()
            self._garbage = 0
        self._garbage += _bytes(model) + _MODEL_OVERHEAD_BYTES


def _bytes(model: keras.Model) -> int:
    """About what training holds: float32 weights and two slots."""
    return 12 * sum(math.prod(variable.shape) for variable in model.variables)


def signed_optimizers(model: keras.Model) -> list[keras_demon.Optimizer]:
    """Those whose `signature` says all that there is to their update: no user's code is in it."""
    return list(filter(_is_signed, keras_demon.optimizers_of(model)))


def _is_signed(optimizer: keras_demon.Optimizer) -> bool:
    if optimizer not in _signed:
        parts = descriptions.parts(descriptions.describe(optimizer))
        _signed[optimizer] = all(str(x.get("module")).startswith("keras_demon") for x in parts)
    return _signed[optimizer]


def signatures(model: keras.Model) -> tuple[Any, ...]:
    """With the digest of a trace under `sketched_updates`, these decide a program."""
    own = tuple(optimizer.signature() for optimizer in signed_optimizers(model))
    return model.jit_compile, own, treatments(model)


def treatments(model: keras.Model) -> str:
    """Each weight's rule and whether it decays. Both may go by names, which no trace shows."""
    return repr(
        [
            (block.indices, block.kind.decays, block.kind.rule is each or block.kind.rule)
            for each in signed_optimizers(model)
            if each.built
            for block in each.state.blocks
        ]
    )


@contextlib.contextmanager
def sketched_updates(model: keras.Model) -> Iterator[None]:
    """Signed optimizers only put each gradient in its weight, which is far quicker to trace."""

    def sketch(optimizer: keras_demon.Optimizer, place: int) -> Any:
        def apply_if(go: Any, grads: Any, weights: Any) -> None:
            optimizer.build(weights)
            for gradient, weight in zip(grads, weights or optimizer.state.weights, strict=True):
                if gradient is not None:
                    value = keras.ops.convert_to_tensor(gradient, weight.dtype, sparse=False)
                    value = value + place if place else value  # Which optimizer has which weight.
                    weight.assign(value if weight.constraint is None else weight.constraint(value))

        return apply_if

    optimizers = signed_optimizers(model)
    for place, optimizer in enumerate(optimizers):
        vars(optimizer)["apply_if"] = sketch(optimizer, place)
    try:
        yield
    finally:
        for optimizer in optimizers:
            del vars(optimizer)["apply_if"]


def held_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """Every built optimizer among the model's attributes, as a GAN has two."""
    held = [value for name, value in sorted(vars(model).items()) if not name.startswith("_")]
    held += [each for value in held if isinstance(value, list | tuple) for each in value]
    found = (each for each in held if isinstance(each, keras.optimizers.Optimizer) and each.built)
    return list({id(each): each for each in found}.values())


def own_variables(model: keras.Model) -> list[keras.Variable]:
    """Those of its layers, its metrics and its optimizers."""
    of_optimizers = (variable for each in held_optimizers(model) for variable in each.variables)
    return [*model.variables, *model.metrics_variables, *of_optimizers]
