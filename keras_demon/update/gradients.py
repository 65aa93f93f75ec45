"""Checks what `apply` was given, before any weight moves."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_demon.backends.base import Backend
from keras_demon.tensors import Tensor, path_of
from keras_demon.update.state import State


def check_gradients(
    state: State, backend: Backend, grads: Sequence[Any], indices: list[int]
) -> dict[int, Tensor]:
    """The gradients that are not None, as tensors, by the index of their weight."""
    if len(grads) != len(indices) or len(set(indices)) != len(indices):
        raise ValueError(
            "Each weight must come once, with one gradient. Received: "
            f"{len(grads)} gradients for {len(indices)} weights, {len(set(indices))} distinct"
        )
    gradients, missing = {}, []
    for index, gradient in zip(indices, grads, strict=True):
        if gradient is None:
            missing.append(path_of(state.weights[index]))
            continue
        gradients[index] = backend.as_gradient(gradient, state.shapes[index])
        if gradients[index] is None:
            raise ValueError(
                f"{path_of(state.weights[index])} has shape {state.shapes[index]}, but its "
                f"gradient has shape {tuple(ops.convert_to_tensor(gradient).shape)}."
            )
    if not gradients:
        raise ValueError("No gradients provided for any variable.")
    if missing:
        warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
    return gradients
