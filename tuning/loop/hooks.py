"""The private parts of Keras that this package relies on."""

from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.utils import naming


def symbolic_batch(data: Any, batch_size: int) -> Any:
    def describe(array: Any) -> Any:
        shape = (min(batch_size, len(array)), *array.shape[1:])
        return keras.KerasTensor(shape, keras.backend.standardize_dtype(array.dtype))

    return keras.tree.map_structure(describe, data)


def build_for(model: keras.Model, data: Any, batch_size: int) -> None:
    """Create the variables of the layers, the metrics and the optimizer, as `fit` would."""
    model._symbolic_build(data_batch=symbolic_batch(data, batch_size))


def used_global_stream() -> bool:
    """Whether anything drew from Keras's global random stream since `set_random_seed`."""
    return global_state.get_global_attribute("global_seed_generator") is not None


def restart_names() -> None:
    """Number layers and metrics from zero again, so that `precision` is not `precision_1`.

    `clear_session` does so too, but also drops compiled kernels and the user's dtype policy.
    """
    naming.reset_uids()
