"""Finds the optimizers that a callback works on."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_demon.base import Optimizer


def _inside(candidate: Any) -> Iterator[Optimizer]:
    if isinstance(candidate, Optimizer):
        yield candidate
    elif isinstance(candidate, keras.optimizers.Optimizer):
        for attribute in ("inner_optimizer", "optimizers"):
            yield from _inside(getattr(candidate, attribute, None))
    elif isinstance(candidate, list | tuple | dict):
        for item in candidate.values() if isinstance(candidate, dict) else candidate:
            yield from _inside(item)


class OptimizerCallback(keras.callbacks.Callback):
    """Works on `optimizers`, or else on every keras-demon optimizer that the model holds."""

    def __init__(self, optimizers: Any = None) -> None:
        super().__init__()
        self._given = optimizers
        self._found: list[Optimizer] = []

    def on_train_begin(self, logs: Any = None) -> None:
        # Beside `optimizer`, a model with its own `train_step` may hold more, as a GAN does.
        holder = vars(self.model) if self._given is None else self._given
        self._found = list({id(optimizer): optimizer for optimizer in _inside(holder)}.values())
        if not self._found:
            seen = getattr(self.model, "optimizer", None) if self._given is None else self._given
            raise ValueError(
                f"{type(self).__name__} found no keras-demon optimizer, only {seen!r}. Compile "
                "the model with one (`keras_demon.from_keras` converts a stock optimizer), or "
                "pass yours as `optimizers`."
            )

    @property
    def optimizers(self) -> list[Optimizer]:
        _ = self.model  # On JAX, this brings the variables back from the training loop.
        return self._found
