"""Adds the current hyperparameters to each epoch's logs."""

from typing import Any

from keras_demon.callbacks.base import OptimizerCallback


class LogHyperparameters(OptimizerCallback):
    """Logs the learning rate, the momentum and whatever else is scheduled, at each epoch's end.

    History always gets them. TensorBoard and CSVLogger do if they come later in the list. With
    several optimizers, each key starts with the optimizer's name.

    >>> model.compile(keras_demon.DemonSGD(momentum=0.5), loss="mse")
    >>> callbacks = [keras_demon.FitHorizon(), keras_demon.LogHyperparameters()]
    >>> model.fit(x, y, epochs=2, callbacks=callbacks, verbose=0).history["momentum"]
    [0.33333334, 0.0]
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self.optimizers:
            prefix = f"{optimizer.name}_" if len(self.optimizers) > 1 else ""
            logs.update({prefix + name: x for name, x in optimizer.current_values().items()})
