"""An optimizer's state as named arrays, whatever the packing and the devices."""

from keras_demon.saving.archive import name_positional_state, read_state, write_state

__all__ = ["name_positional_state", "read_state", "write_state"]
