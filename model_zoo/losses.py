"""The losses that several problems share. Each gives one value per example."""

from typing import Any

import keras
from keras import ops

serializable = keras.saving.register_keras_serializable("model_zoo")


@serializable
def own_loss(y_true: Any, y_pred: Any) -> Any:
    """For a model whose loss needs its input or its noise, and which therefore outputs it."""
    return y_pred


@serializable
def cross_entropy(y_true: Any, y_pred: Any) -> Any:
    """Of integer labels and logits."""
    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


def cross_entropy_where(wanted: Any, labels: Any, logits: Any) -> Any:
    """`cross_entropy` where `wanted`, and 0 elsewhere, whatever the label there."""
    losses = cross_entropy(ops.where(wanted, ops.cast(labels, "int32"), 0), logits)
    return ops.where(wanted, losses, 0.0)
