"""Every private part of TensorFlow that `tuning` relies on."""

import random
import traceback
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context


class _OperationSeeds(random.Random):
    """The seeds that TensorFlow gives eager operations."""

    left_state_in_kernels = False

    def randint(self, a: int, b: int) -> int:
        # A data set takes its seeds as inputs, where any other operation's kernel keeps a stream.
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        self.left_state_in_kernels |= "tensorflow.python.data.util.random_seed" not in callers
        return super().randint(a, b)


def set_seed(seed: int) -> None:
    """`tf.random.set_seed`, which drops every compiled kernel, only if one holds a stream."""
    state = context.context()
    if getattr(getattr(state, "_rng", None), "left_state_in_kernels", True):
        tf.random.set_seed(seed)
    state._seed, state._rng = seed, _OperationSeeds(seed)


def scratch_graph(function: Callable[[Any], Any], specs: Any) -> tuple[Any, Any]:
    """A graph of `function`, and its result there. It is quicker than one that can be run."""
    with tf.__internal__.FuncGraph("scratch").as_default() as graph:
        inputs = tf.nest.map_structure(lambda x: tf.compat.v1.placeholder(x.dtype, x.shape), specs)
        return graph, function(inputs)


def variable_spec(handle: Any) -> tf.TensorSpec | None:
    """None if the resource is no variable."""
    held = getattr(getattr(handle, "_handle_data", None), "shape_and_type", [])
    return tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype) if len(held) == 1 else None
