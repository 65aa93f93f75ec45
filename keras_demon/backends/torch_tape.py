"""Records the torch calls that a function makes, so as to repeat them without Keras in between."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from keras_demon.tensors import Tensor

# These tell nothing of a tensor's numbers, so what the function does next cannot hang on them.
_QUESTIONS = {"__get__", "__len__", "dim", "size", "numel", "is_floating_point", "result_type"}
_CONVERSIONS = {"to", "as_tensor"}
_COMMUTATIVE = {"add", "mul", "maximum"}
_FOR_LISTS = {*_COMMUTATIVE, "sub", "div", "sqrt", "rsqrt", "exp", "log"}
_ELEMENTWISE = {*_FOR_LISTS, "to", "relu", "where"}


class Call(NamedTuple):
    """Its arguments and its result are places in the tape's values."""

    function: Callable[..., Any]
    arguments: list[int]
    keywords: dict[str, int]
    result: int

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")


class Tape(TorchFunctionMode):
    """A function from distinct tensors to a list. Unless it `is_faithful`, do not replay it."""

    def __init__(self, function: Callable[..., list[Any]], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_faithful = True
        self.values = list(inputs)
        self.calls: list[Call] = []
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        with self:
            outputs = function(*inputs)
        self.outputs = list(map(self._place, outputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        several = isinstance(result, tuple) and any(map(torch.is_tensor, result))
        if not (several or torch.is_tensor(result)):
            self.is_faithful &= name in _QUESTIONS
        elif id(result) in self._places or any(result is argument for argument in args):
            self.is_faithful &= name in _CONVERSIONS  # Else it has changed a tensor in place.
        else:
            self._record(func, args, kwargs or {}, result)
            for index, part in enumerate(result if several else ()):
                self._record(operator.getitem, (result, index), {}, part)
        return result

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
        arguments = list(map(self._place, args))
        keywords = {key: self._place(value) for key, value in kwargs.items()}
        self.calls.append(Call(function, arguments, keywords, self._keep(result)))
        return self._places[id(result)]

    def _place(self, value: Any) -> int:
        if id(value) in self._places:
            return self._places[id(value)]
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
            return self._record(lambda *parts: parts, value, {}, value)
        return self._keep(value)

    def _keep(self, value: Any) -> int:
        self._places[id(value)] = len(self.values)
        self.values.append(value)  # Which also keeps its id from being used again.
        return self._places[id(value)]

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        values = _run(self.calls, [*inputs, *self.values[len(inputs) :]])
        return [values[place] for place in self.outputs]


def _run(calls: list[Call], values: list[Any]) -> list[Any]:
    for function, arguments, keywords, result in calls:
        named = {key: values[place] for key, place in keywords.items()} if keywords else keywords
        values[result] = function(*[values[place] for place in arguments], **named)
    return values


class ListTape:
    """A tape of `(gradient, *states, *scalars) -> new states`, replayed on lists of arrays.

    A result takes the memory of an operand that is needed no more, so the states change in place.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        arrays = set(range(1 + len(tape.outputs)))
        last_use = {place: call.result for call in tape.calls for place in call.arguments}
        for place in (0, *tape.outputs):
            last_use.pop(place, None)
        self.is_faithful = tape.is_faithful
        self._on_scalars: list[Call] = []
        self._on_lists: list[Call] = []
        for call in tape.calls:
            if arrays.isdisjoint([*call.arguments, *call.keywords.values()]):
                self._on_scalars.append(call)
                continue
            others = [tape.values[place] for place in call.arguments if place not in arrays]
            plain = not call.keywords and all(getattr(x, "ndim", 0) == 0 for x in others)
            self.is_faithful &= plain and call.name in _ELEMENTWISE
            spare = {
                place
                for place in arrays.intersection(call.arguments)
                if last_use.get(place) == call.result
                and tape.values[place].dtype == tape.values[call.result].dtype
            }
            self._on_lists.append(_for_lists(call, arrays, spare))
            arrays.add(call.result)
        self.is_faithful &= arrays.issuperset(tape.outputs)

    def replay(self, batches: list[list[list[Tensor]]], scalars: list[Tensor]) -> None:
        """Each batch has a list of gradients, and a list for each state."""
        given = 1 + len(self._tape.outputs)
        constants = self._tape.values[given + len(scalars) :]
        shared = _run(self._on_scalars, [*[None] * given, *scalars, *constants])[given:]
        for batch in batches:
            values = _run(self._on_lists, batch + shared)
            states, new = [], []
            for state, place in zip(batch[1:], self._tape.outputs, strict=True):
                if values[place] is not state:
                    states += state
                    new += values[place]
            copy_all(states, new)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """As if all at once: one target may be another's source."""
    if targets:
        overwritten = set(map(id, targets))
        torch._foreach_copy_(targets, [x.clone() if id(x) in overwritten else x for x in sources])


def _for_lists(call: Call, arrays: set[int], spare: set[int]) -> Call:
    arguments = call.arguments
    if call.name in _COMMUTATIVE:
        arguments = sorted(arguments, key=lambda place: (place not in spare, place not in arrays))
    is_list = [place in arrays for place in arguments]

    def one_by_one(*operands: Any) -> list[Tensor]:
        count = len(operands[is_list.index(True)])
        columns = [x if whole else [x] * count for x, whole in zip(operands, is_list, strict=True)]
        return list(map(call.function, *columns))

    def in_place(first: list[Tensor], *others: Any) -> list[Tensor]:
        getattr(torch, f"_foreach_{call.name}_")(first, *others)
        return first

    function: Callable[..., Any] = one_by_one
    if call.name in _FOR_LISTS and is_list[0]:
        function = in_place if arguments[0] in spare else getattr(torch, f"_foreach_{call.name}")
    return call._replace(function=function, arguments=arguments)
