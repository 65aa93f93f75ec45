"""All that the zoo needs to know about Keras's backends."""

from collections.abc import Callable
from typing import Any

import keras


def is_one_tensorflow_cpu() -> bool:
    """True where Keras's `jit_compile="auto"` declines XLA although XLA would work."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.distribute.has_strategy() and not tf.config.list_logical_devices("GPU")


def for_inference(function: Callable[..., Any], xla: bool = False) -> Callable[..., Any]:
    """Compile a pure function of tensors whose gradient nobody needs. JAX always uses XLA."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(
            function, jit_compile=xla or None, reduce_retracing=True, autograph=False
        )
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function)
    import torch

    return torch.no_grad()(function)


def shapes_can_depend_on_data() -> bool:
    """False where a step is always compiled for fixed shapes."""
    return keras.backend.backend() != "jax"
