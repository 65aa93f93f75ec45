"""Keras tells an optimizer nothing of `fit` or `evaluate`, so a callback joins them by itself."""

import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_demon import batch_norm
from keras_demon.hooks import keras_hooks
from keras_demon.models import optimizers_of
from keras_demon.optimizer import Optimizer


class Companion(keras.callbacks.Callback):
    """Comes first among the callbacks of any model that holds one of ours.

    Between epochs the model has the evaluation weights, so validation, checkpoints and early
    stopping all see those, with batch norm to match. It also looks at the horizon before the first
    step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_looked = False
        self._swapped: list[Optimizer] = []
        self._refresher: batch_norm.Refresher | None = None
        self._has_trained = False  # Since batch norm was last refreshed.

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_looked, self._refresher = False, None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for optimizer in optimizers_of(self.model):
            optimizer.use_training_weights()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._has_trained = True
        if not self._has_looked:  # Only now have all other callbacks had their say.
            self._has_looked = True
            for optimizer in optimizers_of(getattr(self.model, "optimizer", None)):
                optimizer.check_horizon()
            for optimizer in optimizers_of(self.model):
                _warn_if_spent(optimizer)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap_in()

    def on_test_begin(self, logs: Any = None) -> None:
        self._swapped = self._swap_in()

    def _swap_in(self) -> list[Optimizer]:
        swapped = [x for x in optimizers_of(self.model) if x.use_evaluation_weights()]
        if swapped and self._has_trained:
            self._has_trained = False
            self._refresh_batch_norm()
        return swapped

    def _refresh_batch_norm(self) -> None:
        self._refresher = self._refresher or batch_norm.Refresher(self.model)
        inputs = batch_norm.training_inputs(self.model)
        if inputs and type(self.model).train_step is keras.Model.train_step:
            self._refresher(inputs())
        elif self._refresher.layers:
            warnings.warn(
                "Batch norm has the statistics of the training weights, and not of their average: "
                "`fit` cannot refresh it from a generator, or for a `train_step` of your own. Call "
                "`keras_demon.refresh_batch_norm(model, x)` afterwards.",
                stacklevel=2,
            )

    def on_test_end(self, logs: Any = None) -> None:
        for optimizer in self._swapped:
            optimizer.use_training_weights()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end


def _warn_if_spent(optimizer: Optimizer) -> None:
    horizon = optimizer.needs_horizon and optimizer.total_steps
    if not horizon or optimizer.clock.step < horizon:
        return
    if names := optimizer.hyperparameters.decaying:
        warnings.warn(
            f"Optimizer {optimizer.name!r} has used up its horizon of {horizon} steps, so this "
            f"call of `fit` runs with `{names[0]}` at its last value. For a new decay, pass "
            "`callbacks=[keras_demon.FitHorizon()]`. For one decay over several calls, give each "
            "`FitHorizon(epochs=...)` with the epochs of them all.",
            stacklevel=2,
        )


@keras_hooks.extend(keras.callbacks.CallbackList, "set_model")
def _join(stock: Callable[..., None], callbacks: keras.callbacks.CallbackList, model: Any) -> None:
    joined = any(isinstance(callback, Companion) for callback in callbacks.callbacks)
    if not joined and optimizers_of(model):
        callbacks.callbacks = [Companion(), *callbacks.callbacks]
    stock(callbacks, model)
