"""Scalar arithmetic on the host: a schedule then costs the device no kernel, and no wait."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keras_demon.hooks import torch_hooks
from keras_demon.tensors import Tensor

_NUMPY_TYPES = {
    getattr(torch, np.dtype(kind).name): kind
    for kind in (np.bool_, np.int32, np.int64, np.float32, np.float64)
}
_TORCH_TYPES = {kind: dtype for dtype, kind in _NUMPY_TYPES.items()}

_AS_OPERATORS = ("add", "sub", "mul", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_AS_IN_NUMPY = (
    *("subtract", "multiply", "divide", "remainder", "minimum", "maximum", "floor", "ceil"),
    *("square", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "logical_and", "logical_or"),
    *("less", "greater"),
)
_TWINS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_AS_OPERATORS, "getitem", "__eq__")},
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    "div": operator.truediv,
    "__floordiv__": operator.floordiv,
    "__rsub__": lambda x, other: other - x,
    "__rdiv__": lambda x, other: other / x,
    "__rpow__": lambda x, other: other**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "where": lambda condition, x, other: x if condition else other,
    "to": lambda x, *_: x,
    "as_tensor": lambda x: x,
    "full": lambda _, x: x,
    "ones_like": lambda _: 1,
    "zeros_like": lambda _: 0,
}
_HARMLESS_KEYWORDS = {"dtype", "device", "inplace"}


def host_twin(name: str, keywords: dict[str, Any], result: Any) -> Callable[..., Any] | None:
    """What does in NumPy the work of the torch call that gave `result`."""
    if name == "unbind" and all(part.ndim == 0 for part in result):
        return lambda vector, *_: vector
    known = name in _TWINS and _HARMLESS_KEYWORDS.issuperset(keywords)
    if not (known and torch.is_tensor(result) and result.ndim == 0):
        return None
    twin, kind = _TWINS[name], _NUMPY_TYPES.get(result.dtype)
    return None if kind is None else lambda *operands: kind(twin(*operands))


def as_tensor(value: Any, device: torch.device) -> Any:
    """A value from the host as a tensor. Anything else stays as it is."""
    if type(value) in _TORCH_TYPES:  # Filling in a number does not wait, as a copy would.
        return torch.full((), value.item(), dtype=_TORCH_TYPES[type(value)], device=device)
    return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value


class HostCopies:
    """Small tensors' values, read again only after someone else has changed them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, int, Any]] = {}

    def get(self, tensor: Tensor) -> Any:
        _, version, value = self._known.get(id(tensor), (None, None, None))
        if version != torch_hooks.version(tensor):
            value = tensor.detach().cpu().numpy().copy()[()]
            self._remember(tensor, value)
        return value

    def set(self, tensor: Tensor, value: np.generic) -> None:
        tensor.fill_(value.item())
        self._remember(tensor, value)

    def _remember(self, tensor: Tensor, value: Any) -> None:
        self._known[id(tensor)] = tensor, torch_hooks.version(tensor), value
