"""The optimizers that a model holds, and the weights that they evaluate with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_demon.optimizer import Optimizer


def _inside(candidate: Any) -> Iterator[Optimizer]:
    if isinstance(candidate, Optimizer):
        yield candidate
    elif isinstance(candidate, keras.optimizers.Optimizer):
        for attribute in ("inner_optimizer", "optimizers"):
            yield from _inside(getattr(candidate, attribute, None))
    elif isinstance(candidate, list | tuple | dict):
        for item in candidate.values() if isinstance(candidate, dict) else candidate:
            yield from _inside(item)


def optimizers_of(holder: Any) -> list[Optimizer]:
    """Each keras-demon optimizer in a model, a wrapper or a list, once."""
    # Beside `optimizer`, a model with its own `train_step` may hold more, as a GAN does.
    found = _inside(vars(holder) if isinstance(holder, keras.Model) else holder)
    return list({id(optimizer): optimizer for optimizer in found}.values())


@contextlib.contextmanager
def evaluating(model: keras.Model) -> Iterator[None]:
    """Inside, the model has its optimizers' evaluation weights. No rule has any yet."""
    yield
