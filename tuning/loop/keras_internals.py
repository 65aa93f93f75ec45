"""The private parts of Keras that this package relies on."""

import random
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.utils import naming, rng_utils


def symbolic_batch(data: Any, batch_size: int) -> Any:
    def describe(array: Any) -> Any:
        shape = (min(batch_size, len(array)), *array.shape[1:])
        return keras.KerasTensor(shape, keras.backend.standardize_dtype(array.dtype))

    return keras.tree.map_structure(describe, data)


def build_for(model: keras.Model, data: Any, batch_size: int) -> None:
    """Create the variables of the layers, the metrics and the optimizer, as `fit` would."""
    model._symbolic_build(data_batch=symbolic_batch(data, batch_size))


def seed_keras(seed: int) -> None:
    """`set_random_seed`, but for TensorFlow's own seed: setting that drops all compiled kernels."""
    if keras.backend.backend() != "tensorflow":
        keras.utils.set_random_seed(seed)
        return
    global_state.set_global_attribute(rng_utils.GLOBAL_RANDOM_SEED, seed)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)
    random.seed(seed)
    np.random.seed(seed)


def used_global_stream() -> bool:
    """Whether anything drew from Keras's global random stream since it was last seeded."""
    return global_state.get_global_attribute(GLOBAL_SEED_GENERATOR) is not None


def restart_names() -> None:
    """Number layers and metrics from zero again, so that `precision` is not `precision_1`.

    `clear_session` does so too, but also drops compiled kernels and the user's dtype policy.
    """
    naming.reset_uids()
