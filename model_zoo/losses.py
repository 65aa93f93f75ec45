"""The losses that several problems share. Each gives one value per example."""

from typing import Any

import keras

serializable = keras.saving.register_keras_serializable("model_zoo")


@serializable
def own_loss(y_true: Any, y_pred: Any) -> Any:
    """For a model whose loss needs its input or its noise, and which therefore outputs it."""
    return y_pred
