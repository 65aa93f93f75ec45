"""Records the torch calls that a function makes, so as to repeat them without Keras in between."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from keras_demon.backends.torch_scalars import as_tensor, host_twin

# These tell nothing of a tensor's numbers, so what the function does next cannot hang on them.
_QUESTIONS = {"__get__", "__len__", "dim", "size", "numel", "is_floating_point", "result_type"}
_CONVERSIONS = {"to", "as_tensor"}


class Call(NamedTuple):
    """Its arguments and its result are places in the tape's values."""

    name: str
    function: Callable[..., Any]
    on_host: Callable[..., Any] | None
    arguments: list[int]
    keywords: dict[str, int]
    result: int


class Tape(TorchFunctionMode):
    """A function from distinct tensors to a list. Unless it `is_faithful`, do not replay it."""

    def __init__(
        self, function: Callable[..., list[Any]], inputs: Sequence[Any], device: torch.device
    ) -> None:
        super().__init__()
        self.is_faithful, self.device = True, device
        self.values = [x.clone() if torch.is_tensor(x) else as_tensor(x, device) for x in inputs]
        self.calls: list[Call] = []
        self._places = {id(x): place for place, x in enumerate(self.values) if torch.is_tensor(x)}
        with self:
            outputs = function(*self.values)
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
        name, arguments = getattr(function, "__name__", ""), list(map(self._place, args))
        keywords = {key: self._place(value) for key, value in kwargs.items()}
        twin = host_twin(name, kwargs, result)
        self.calls.append(Call(name, function, twin, arguments, keywords, self._keep(result)))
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

    def run(self, calls: list[Call], inputs: Sequence[Any]) -> list[Any]:
        """All values after `calls`. A call whose operands are all on the host runs there."""
        values, device = [*inputs, *self.values[len(inputs) :]], self.device
        with np.errstate(all="ignore"):
            for _, function, on_host, arguments, keywords, result in calls:
                operands = [values[place] for place in arguments]
                if on_host and _TENSOR_TYPES.isdisjoint(map(type, operands)):
                    values[result] = on_host(*operands)
                else:
                    named = {key: as_tensor(values[x], device) for key, x in keywords.items()}
                    values[result] = function(*[as_tensor(x, device) for x in operands], **named)
        return values

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        values = self.run(self.calls, inputs)
        return [values[place] for place in self.outputs]


_TENSOR_TYPES = {torch.Tensor, torch.nn.Parameter}
