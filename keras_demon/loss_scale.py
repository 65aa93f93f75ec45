"""Dynamic loss scaling that all replicas agree on."""

from typing import Any

import keras
from keras import ops

from keras_demon import backends
from keras_demon.tensors import Tensor


@keras.saving.register_keras_serializable("keras_demon")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's wrapper, but an overflow on any replica skips the step and lowers the scale.

    The stock one looks at the first replica alone. On one device the two are the same.

    >>> model.compile(keras_demon.LossScaleOptimizer(keras_demon.DemonAdam()), loss="mse")
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backend = backends.current()

    def check_finite(self, grads: list[Tensor]) -> Tensor:
        overflowed = ops.logical_not(super().check_finite(grads))
        return ops.logical_not(self._backend.on_any_replica(overflowed))
