"""Layers that the image models share."""

from typing import Any

from keras import layers, ops, regularizers


def convolution(x: Any, width: int, l2: float, size: int = 3, **arguments: Any) -> Any:
    """`l2` is in Keras's units, in which torch's `weight_decay=c` is c / 2."""
    arguments = {"kernel_initializer": "he_normal", "padding": "same", **arguments}
    return layers.Conv2D(width, size, kernel_regularizer=regularizers.L2(l2), **arguments)(x)


def batch_norm(x: Any) -> Any:
    # With Keras's momentum of 0.99, the statistics lag epochs behind on a small data set.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def norm_relu(x: Any) -> Any:
    return layers.ReLU()(batch_norm(x))


def logits(x: Any, classes: int, **arguments: Any) -> Any:
    return layers.Dense(classes, dtype="float32", name="logits", **arguments)(x)


def one_hot(indices: Any, count: int, dtype: str) -> Any:
    """torch's own may read the indices on the host, to check their range."""
    return ops.cast(ops.equal(indices[..., None], ops.arange(count)), dtype)
