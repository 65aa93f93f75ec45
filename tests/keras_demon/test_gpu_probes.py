"""Each probe notices a planted fault, and nothing in its absence."""

import keras
import numpy as np
import pytest
from keras import ops

from tests import gpu_probes
from tests.keras_demon.support import BACKEND

if BACKEND == "tensorflow":
    import tensorflow as tf


def graph_of(function, *arguments):
    return tf.function(function, autograph=False).get_concrete_function(*arguments).graph


def test_an_operation_without_a_gpu_kernel_is_found_in_nested_functions_but_not_in_xla():
    if not gpu_probes.knows_gpu_kernels():
        pytest.skip("needs a build of TensorFlow with CUDA")

    def missing(dtype, jit_compile):
        gather = tf.function(lambda x: tf.gather(x, [0]), jit_compile=jit_compile)
        graph = graph_of(lambda x: gather(x), tf.zeros(3, dtype))
        return gpu_probes.ops_without_a_gpu_kernel(graph)

    assert missing("uint8", False) == {"GatherV2": 1}
    assert missing("uint8", True) == missing("float32", False) == {}


def test_a_branch_on_a_value_is_found_but_not_one_on_a_shape():
    def branches(condition):
        choose = tf.function(lambda x: tf.cond(condition(x), lambda: x, lambda: -x))
        return gpu_probes.branches_on_a_device_value(graph_of(choose, tf.TensorSpec([None])))

    assert len(branches(lambda x: x[0] > 0)) == 1
    assert not branches(lambda x: tf.size(x) > 1)


@pytest.mark.every_backend
@pytest.mark.parametrize("read", [bool, float, ops.convert_to_numpy, lambda x: np.asarray(x)])
def test_a_read_is_counted(read):
    variable = keras.Variable(1.0, trainable=False)
    with gpu_probes.host_reads() as reads, gpu_probes.host_reads("keras_demon") as ours:
        doubled = variable + variable
        assert not reads
        read(doubled)
    assert reads
    assert not ours


@pytest.mark.backend("tensorflow", "jax")
def test_a_compilation_for_a_new_shape_is_counted():
    if BACKEND == "tensorflow":
        double = tf.function(lambda x: 2 * x, [tf.TensorSpec([None])], jit_compile=True)
    else:
        import jax

        double = jax.jit(lambda x: 2 * x)
    known, new = ops.ones(2), ops.ones(3)
    double(known)
    for x, count in ((known, 0), (new, 1)):
        with gpu_probes.compilations() as seen:
            double(x)
        assert len(seen) == count


def test_a_new_trace_is_counted():
    with gpu_probes.compilations() as seen:
        tf.function(ops.ones)(2)
    assert seen == ["traced ones"]
