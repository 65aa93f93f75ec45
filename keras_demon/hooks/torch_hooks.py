"""Every use of a private part of torch."""

from collections.abc import Callable
from typing import Any

import torch

from keras_demon.tensors import Tensor

flatten = torch._utils._flatten_dense_tensors
unflatten = torch._utils._unflatten_dense_tensors


def for_lists(name: str) -> Callable[..., Any]:
    """The form of an operation that takes lists of tensors, and is one kernel on a GPU."""
    return getattr(torch, f"_foreach_{name}")


def version(tensor: Tensor) -> int:
    """Grows whenever the tensor is changed in place."""
    return tensor._version


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base
