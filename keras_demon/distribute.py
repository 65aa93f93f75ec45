"""What `model.fit` needs in order to run on several workers. It imports TensorFlow."""

import os
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_demon.hooks import keras_hooks


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, made to accept the two calls of `reduce` that stop Keras's `fit`."""

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        if tf.nest.is_nested(value):
            # `fit` averages its whole first batch, only to learn the shapes.
            return tf.nest.map_structure(lambda x: self.experimental_local_results(x)[0], value)
        # It also averages its logs along axis 0, which a scalar lacks.
        is_scalar = tf.convert_to_tensor(self.experimental_local_results(value)[0]).shape.rank == 0
        return super().reduce(reduce_op, value, None if is_scalar else axis)


class BackupAndRestore(keras.callbacks.Callback):
    """Backs up each epoch to a folder that all workers share, and resumes from it.

    With Keras's own, workers write over each other's file, or keep backups of different epochs.
    Here the chief alone writes, and a backup appears whole or not at all. It is deleted when
    training ends.
    """

    def __init__(self, backup_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        self.backup_dir = Path(backup_dir)

    def _backups(self) -> dict[int, Path]:
        paths = self.backup_dir.glob("epoch-*.weights.h5")
        return {int(path.name.split(".")[0].removeprefix("epoch-")): path for path in paths}

    @property
    def _is_chief(self) -> bool:
        return getattr(self.model.distribute_strategy.extended, "should_checkpoint", True)

    def on_train_begin(self, logs: Any = None) -> None:
        backups, strategy = self._backups(), self.model.distribute_strategy
        epoch = max(backups, default=0)
        everyone = strategy.gather(strategy.run(lambda: tf.constant([float(epoch)])), axis=0)
        if len(seen := {int(other) for other in everyone}) > 1:
            raise ValueError(
                f"The workers see backups of different epochs, {sorted(seen)}, in "
                f"{self.backup_dir}. It must be one folder on a file system that they share."
            )
        if epoch:
            self.model.optimizer.build(self.model.trainable_variables)
            self.model.load_weights(backups[epoch])
            keras_hooks.skip_to_epoch(self.model, epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Every worker must save, because reading a per-replica variable sums it over them all.
        if not self._is_chief:
            with tempfile.TemporaryDirectory() as scratch:
                self.model.save_weights(Path(scratch, "unused.weights.h5"))
            return
        self.backup_dir.mkdir(parents=True, exist_ok=True)
        older, partial = self._backups(), self.backup_dir / "partial.weights.h5"
        self.model.save_weights(partial)
        partial.replace(self.backup_dir / f"epoch-{epoch + 1}.weights.h5")
        for path in older.values():
            path.unlink()

    def on_train_end(self, logs: Any = None) -> None:
        keras_hooks.skip_to_epoch(self.model, 0)
        if self._is_chief:
            for path in self._backups().values():
                path.unlink()
