"""An optimizer's state as named arrays, whatever the packing and the devices."""

from keras_demon.saving import wrappers  # noqa: F401  (It extends Keras's wrappers.)
from keras_demon.saving.named import read_state, write_state
from keras_demon.saving.positional import name_positional_state

__all__ = ["name_positional_state", "read_state", "write_state"]
