"""Steps on TensorFlow: one graph that loops over batches."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tuning.loop.epochs import Steps


def shared_tensor(array: np.ndarray) -> Any:
    """On a lone CPU, a tensor over the memory of an array of pixels or ids; otherwise None.

    JAX and torch spare that copy by themselves.
    """
    shareable = array.flags.carray and array.size and array.ctypes.data % 64 == 0
    if array.dtype.kind in "iu" and shareable and len(tf.config.list_logical_devices()) == 1:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return None


def gather(data: Any, indices: Any) -> Any:
    return tf.nest.map_structure(lambda array: tf.gather(array, indices), data)


def steps(model: keras.Model, data: Any, batch_size: int, training: bool) -> Steps:
    # XLA gets the step alone: inside an XLA loop, convolutions are some 20 times slower on a CPU.
    step = tf.function(
        model.train_step if training else model.test_step, jit_compile=bool(model.jit_compile)
    )

    def loop(data: Any, batches: Any) -> None:
        def body(row: Any) -> Any:
            step(gather(data, batches[row]))
            return [row + 1]

        tf.while_loop(lambda row: row < tf.shape(batches)[0], body, [0], parallel_iterations=1)

    # With a short last batch to come, one trace of unknown width serves both sizes.
    width = None if len(tf.nest.flatten(data)[0]) % batch_size else batch_size
    specs = tf.nest.map_structure(tf.type_spec_from_value, data)
    program = tf.function(loop, [specs, tf.TensorSpec([None, width], tf.int32)], autograph=False)

    def run(batches: np.ndarray, serial: int) -> None:
        program(data, batches)

    return run
