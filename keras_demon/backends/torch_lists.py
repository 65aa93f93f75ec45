"""Replays an element-wise tape on lists of tensors, in place."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keras_demon.backends.torch_scalars import as_tensor
from keras_demon.backends.torch_tape import Call, Tape
from keras_demon.hooks import torch_hooks
from keras_demon.tensors import Tensor

_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}
_FOR_LISTS = {*_COMMUTATIVE, "sub", "div", "sqrt", "rsqrt", "exp", "log", "abs", "neg"}
_SCALED = {"add_scaled": 1, "sub_scaled": -1}  # (a, b, scalar) to a + sign * scalar * b.
_ELEMENTWISE = {*_FOR_LISTS, *_SCALED, "to", "relu", "where", "eq", "square", "sign"}
_copy = torch_hooks.for_lists("copy_")


class ListTape:
    """A tape of `(gradient, *states, *scalars) -> new states`.

    A result takes the memory of an operand that is needed no more, so the states change in place.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self._width = tape, 1 + len(tape.outputs)
        self._arrays = set(range(self._width))
        self._on_scalars: list[Call] = []
        on_arrays = []
        for call in tape.calls:
            if self._arrays.isdisjoint([*call.arguments, *call.keywords.values()]):
                self._on_scalars.append(call)
            else:
                on_arrays.append(call)
                self._arrays.add(call.result)
        self.is_faithful = (
            tape.is_faithful
            and self._arrays.issuperset(tape.outputs)
            and all(map(self._is_plain, on_arrays))
        )
        on_arrays = self._fuse(on_arrays) if self.is_faithful else []
        self._last_use = {place: call.result for call in on_arrays for place in call.arguments}
        for place in (0, *tape.outputs):
            self._last_use.pop(place, None)
        self._on_lists = [(self._for_lists(call), self._spent_by(call)) for call in on_arrays]

    def _is_plain(self, call: Call) -> bool:
        values = self._tape.values
        others = [values[place] for place in call.arguments if place not in self._arrays]
        return (
            call.name in _ELEMENTWISE
            and all(getattr(other, "ndim", 0) == 0 for other in others)
            and not any(torch.is_tensor(values[place]) for place in call.keywords.values())
        )

    def _fuse(self, calls: list[Call]) -> list[Call]:
        """Make one pass of `a + scalar * b`, unless `b` is a state, which is scaled in place."""
        uses = Counter([place for call in calls for place in call.arguments] + self._tape.outputs)
        products = {}
        for call in calls:
            if call.name == "mul" and uses[call.result] == 1:
                scalar, array = sorted(call.arguments, key=self._arrays.__contains__)
                if scalar not in self._arrays and not 0 < array < self._width:
                    products[call.result] = [array, scalar]
        fused = {call.result: call for call in calls}
        for call in calls:
            if call.name not in ("add", "sub") or call.keywords:
                continue
            base, term = call.arguments
            if call.name == "add" and term not in products:
                base, term = term, base
            if term in products and base in self._arrays:
                arguments = [base, *products[term]]
                if len({self._tape.values[place].dtype for place in (*arguments[:2], term)}) == 1:
                    del fused[term]
                    name = f"{call.name}_scaled"
                    fused[call.result] = call._replace(name=name, arguments=arguments)
        return list(fused.values())

    def _spent_by(self, call: Call) -> set[int]:
        """The arrays that nothing reads after this call."""
        arrays = self._arrays.intersection(call.arguments)
        return {place for place in arrays if self._last_use.get(place) == call.result}

    def _for_lists(self, call: Call) -> Call:
        arrays, values, arguments = self._arrays, self._tape.values, call.arguments
        spare = {x for x in self._spent_by(call) if values[x].dtype == values[call.result].dtype}
        if call.name in _COMMUTATIVE:
            arguments = sorted(arguments, key=lambda x: (x not in spare, x not in arrays))
        in_place = arguments[0] in spare
        if call.name in _SCALED:
            function = _scaled_sum(_SCALED[call.name], in_place)
        elif call.name in _FOR_LISTS and arguments[0] in arrays and not call.keywords:
            function = _all_at_once(call.name, in_place)
        else:
            keywords = {key: values[place] for key, place in call.keywords.items()}
            single = functools.partial(call.function, **keywords)
            function = _one_by_one(single, [x in arrays for x in arguments], self._tape.device)
        return call._replace(function=function, arguments=arguments)

    def replay(self, batches: list[list[list[Tensor]]], scalars: list[Any]) -> None:
        """Each batch has a list of gradients, and a list for each state."""
        shared = self._tape.run(self._on_scalars, [None] * self._width + scalars)[self._width :]
        for batch in batches:
            values = batch + shared
            for (_, function, _, arguments, _, result), spent in self._on_lists:
                values[result] = function(*[values[place] for place in arguments])
                # Freed all at once, their memory would go back to the system after each batch.
                for place in spent:
                    values[place] = None
            states: list[Tensor] = []
            new: list[Tensor] = []
            for state, place in zip(batch[1:], self._tape.outputs, strict=True):
                if values[place] is not state:
                    states += state
                    new += values[place]
            copy_all(states, new)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """As if all at once: one target may be another's source."""
    changing = set(map(id, targets))
    if not changing.isdisjoint(map(id, sources)):
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] is not pair[1]]
        targets = [target for target, _ in pairs]
        sources = [x.clone() if id(x) in changing else x for _, x in pairs]
    if targets:
        _copy(targets, sources)


def _all_at_once(name: str, in_place: bool) -> Callable[..., list[Tensor]]:
    operation = torch_hooks.for_lists(name + "_" * in_place)

    def call(first: list[Tensor], other: Any = None) -> list[Tensor]:
        if other is None:
            result = operation(first)
        elif isinstance(other, np.generic):
            result = operation(first, other.item())
        elif not torch.is_tensor(other) or name in ("mul", "div"):
            result = operation(first, other)
        elif name == "add":  # Without `alpha`, torch would read the tensor to get a number.
            result = operation(first, other, alpha=1)
        else:
            result = operation(first, [other] * len(first))
        return first if in_place else result

    return call


def _scaled_sum(sign: int, in_place: bool) -> Callable[..., list[Tensor]]:
    add, multiply = torch_hooks.for_lists("add" + "_" * in_place), torch_hooks.for_lists("mul")

    def call(base: list[Tensor], term: list[Tensor], scalar: Any) -> list[Tensor]:
        if torch.is_tensor(scalar):
            term, scalar = multiply(term, scalar), 1
        result = add(base, term, alpha=sign * float(scalar))
        return base if in_place else result

    return call


def _one_by_one(
    function: Callable[..., Tensor], are_lists: list[bool], device: torch.device
) -> Callable[..., list[Tensor]]:
    def call(*operands: Any) -> list[Tensor]:
        count, pairs = len(operands[are_lists.index(True)]), zip(operands, are_lists, strict=True)
        columns = [x if is_list else [as_tensor(x, device)] * count for x, is_list in pairs]
        return list(map(function, *columns))

    return call
