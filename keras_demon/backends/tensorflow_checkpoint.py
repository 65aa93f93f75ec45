"""Gives `tf.train.Checkpoint` the same entries that Keras's own files hold."""

from typing import Any

import tensorflow as tf

from keras_demon.saving import archive
from keras_demon.tensors import Tensor


class CheckpointPart(tf.__internal__.tracking.Trackable):
    """A part of an optimizer's saved state.

    The part that `build` creates is separate, so that a checkpoint restored before the first step
    can deliver it later.
    """

    def __init__(self, optimizer: Any, part: str) -> None:
        self._optimizer, self._part = optimizer, part

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        entries = archive.PARTS[self._part](self._optimizer)
        return {name: tf.convert_to_tensor(x) for name, x in archive.read(entries).items()}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> None:
        archive.write(archive.PARTS[self._part](self._optimizer), restored_tensors)
        self._optimizer.clock.notice_horizon()
