"""The optimizers that a model holds, and the weights that they evaluate with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_demon.optimizer import Optimizer

# Every model that Keras trains is searched, and may hold a vocabulary, or a list that holds itself.
_LONGEST, _DEEPEST = 1000, 6


def _inside(candidate: Any, depth: int) -> Iterator[Optimizer]:
    if isinstance(candidate, Optimizer):
        yield candidate
    elif isinstance(candidate, keras.optimizers.Optimizer):
        for attribute in ("inner_optimizer", "optimizers"):
            yield from _inside(getattr(candidate, attribute, None), depth)
    elif isinstance(candidate, list | tuple | dict) and depth and len(candidate) <= _LONGEST:
        for item in candidate.values() if isinstance(candidate, dict) else candidate:
            yield from _inside(item, depth - 1)


def optimizers_of(model: Any) -> list[Optimizer]:
    """Each keras-demon optimizer that a model holds, once. A wrapper or a list will do too."""
    # Beside `optimizer`, a model with its own `train_step` may hold more, as a GAN does.
    holders = list(vars(model).values()) if isinstance(model, keras.Model) else [model]
    found = (optimizer for holder in holders for optimizer in _inside(holder, _DEEPEST))
    return list({id(optimizer): optimizer for optimizer in found}.values())


@contextlib.contextmanager
def evaluating(model: keras.Model) -> Iterator[None]:
    """Inside, the model has its optimizers' evaluation weights. After, training goes on unmoved.

    `fit`, `evaluate` and `predict` need no such help. It is for calling the model directly in the
    middle of a run, and does nothing for a rule that evaluates the weights that it trains.

    >>> with keras_demon.evaluating(model):
    ...     predictions = model(x)
    """
    optimizers = [optimizer for optimizer in optimizers_of(model) if optimizer.evaluates_apart]
    if optimizers and hasattr(model, "jax_state_sync"):
        model.jax_state_sync()
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            if optimizer.use_evaluation_weights():
                stack.callback(optimizer.use_training_weights)
        yield
