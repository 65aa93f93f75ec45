"""Every use of a private part of TensorFlow."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_demon.tensors import Tensor

__all__ = ["PerReplica", "is_op_determinism_enabled"]

smart_cond = tf.__internal__.smart_cond.smart_cond
maybe_merge_call = tf.__internal__.distribute.interim.maybe_merge_call
strategy_supports_no_merge_call = tf.__internal__.distribute.strategy_supports_no_merge_call


def call_flat(concrete_function: Any, tensors: list[Tensor]) -> None:
    """Call a traced function without checking its arguments."""
    concrete_function._call_flat(tensors, concrete_function.captured_inputs)


class CheckpointPart(tf.__internal__.tracking.Trackable):
    """Named arrays that `tf.train.Checkpoint` saves and restores."""

    def __init__(
        self, read: Callable[[], dict[str, Any]], write: Callable[[dict[str, Tensor]], None]
    ) -> None:
        self._read, self._write = read, write
        self.was_restored = False

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {name: tf.convert_to_tensor(array) for name, array in self._read().items()}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> None:
        self._write(restored_tensors)
        self.was_restored = True


def show_to_checkpoints(owner: Any, parts: dict[str, CheckpointPart]) -> None:
    """Make `parts` all that a checkpoint sees of `owner`."""

    def children(save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return dict(parts)
        return type(owner)._trackable_children(owner, save_type, **options)

    owner._trackable_children = children
    with tf.init_scope():  # Tracking carries out a restore that was waiting for a part.
        for name, part in parts.items():
            owner._track_trackable(part, name, overwrite=True)
