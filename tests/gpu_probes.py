"""Shows from a CPU what would break or crawl on a GPU."""

import contextlib
import itertools
import re
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import keras
import numpy as np

BACKEND = keras.config.backend()


# TensorFlow's graphs.


def _functions_of(node):
    for attribute in node.attr.values():
        yield from ([attribute.func] if attribute.HasField("func") else attribute.list.func)


def _is_compiled(owner):
    return "_XlaMustCompile" in owner.attr and owner.attr["_XlaMustCompile"].b


def _bodies(graph, inside_xla):
    """The nodes of a graph, and those of each function that it calls, call by call."""
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    waiting = [definition.node]
    while waiting:
        yield (nodes := waiting.pop())
        for node in nodes:
            for function in (library[named.name] for named in _functions_of(node)):
                if inside_xla or not (_is_compiled(node) or _is_compiled(function)):
                    waiting.append(function.node_def)


def _has_gpu_kernel(node):
    from tensorflow.python.framework import kernels

    def allows(constraint):
        given = node.attr[constraint.name]
        types = [given.type] if given.HasField("type") else given.list.type
        return set(types) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def knows_gpu_kernels():
    """False for a build of TensorFlow without CUDA, whose registry says nothing of GPUs."""
    from tensorflow.python.framework import kernels

    return any(k.device_type == "GPU" for k in kernels.get_registered_kernels_for_op("Sqrt").kernel)


def ops_without_a_gpu_kernel(graph):
    """Counts the operations, outside XLA, that TensorFlow would have to run on the host."""
    nodes = (node for body in _bodies(graph, inside_xla=False) for node in body)
    plain = (node for node in nodes if not any(_functions_of(node)))
    return Counter(node.op for node in plain if not _has_gpu_kernel(node))


def branches_on_a_device_value(graph):
    """The names of the conditionals that hang on more than shapes. Each makes the host wait."""

    def is_known_on_host(name, nodes):
        node = nodes.get(name.partition(":")[0])
        if node is None:  # An argument of the function.
            return False
        inputs = [source for source in node.input if not source.startswith("^")]
        if node.op in ("Const", "Shape", "Size", "Rank"):
            return True
        return bool(inputs) and all(is_known_on_host(source, nodes) for source in inputs)

    return [
        node.name
        for body in _bodies(graph, inside_xla=True)
        for node in body
        if node.op.removeprefix("Stateless") in ("If", "Case")
        and not is_known_on_host(node.input[0], {other.name: other for other in body})
    ]


def as_if_on_a_gpu():
    """Trace inside this. On a CPU, an update of large weights branches where it would select."""
    from keras_demon.backends.tensorflow_replicas import TensorFlowDevice

    return mock.patch.object(TensorFlowDevice, "is_cpu", False)


def replica_hlo(strategy, step, *arguments):
    """The HLO of `step(*arguments)` for a MirroredStrategy's first replica. Nothing is run.

    The strategy is told that its CPUs are GPUs with NCCL, and so takes their path.
    """
    import tensorflow as tf
    from tensorflow.python.distribute import mirrored_strategy

    kinds, extended = tf.distribute.experimental, strategy.extended
    nccl = kinds.CommunicationOptions(implementation=kinds.CommunicationImplementation.NCCL)
    compiled, lowered = tf.function(step, jit_compile=True), []

    def lower():
        if not lowered:
            compiler_ir = compiled.experimental_get_compiler_ir(*arguments)
            lowered.append(compiler_ir(stage="hlo", device_name=extended.worker_devices[0]))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(mirrored_strategy, "_is_gpu_device", lambda _: True))
        stack.enter_context(mock.patch.object(extended, "_communication_options", nccl))
        for holder in (extended._collective_ops, *extended._collective_ops._launchers):
            stack.enter_context(mock.patch.object(holder, "_options", nccl))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Of `device_name`.
        strategy.run(lower)
    return lowered[0]


def instructions(hlo, *names):
    return sum(len(re.findall(rf" {name}(?:-start)?\(", hlo)) for name in names)


def collectives(hlo):
    kinds = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
    return instructions(hlo, *kinds)


# Any backend.


def _watching(owner, name, notice):
    """Calls `notice` with the arguments of each call of a function, method or property."""
    original = getattr(owner, name)
    function = original.fget if isinstance(original, property) else original

    def watched(*arguments, **keywords):
        notice(*arguments)
        return function(*arguments, **keywords)

    return mock.patch.object(
        owner, name, property(watched) if isinstance(original, property) else watched
    )


@contextlib.contextmanager
def host_reads(package=None):
    """Gives a list that gets a line for each read of a tensor's numbers in Python.

    With a `package`, only reads that have one of its modules on the stack, below `fit`, count.
    """
    reads = []

    def notice(*_):
        stack = (frame for frame, _ in traceback.walk_stack(None))
        inside_fit = itertools.takewhile(lambda frame: frame.f_code.co_name != "fit", stack)
        modules = (frame.f_globals.get("__name__", "") for frame in inside_fit)
        if package is None or any(name.partition(".")[0] == package for name in modules):
            frames = traceback.extract_stack(sys._getframe(2), limit=6)
            reads.append(" < ".join(f"{frame.name}:{frame.lineno}" for frame in reversed(frames)))

    def notice_tensor(value=None, *_):
        # On a CPU, NumPy takes a tensor's memory without calling any method of the tensor.
        if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
            notice()

    watchers = [_watching(np, name, notice_tensor) for name in ("array", "asarray")]
    if BACKEND == "tensorflow":
        from tensorflow.python.framework.ops import _EagerTensorBase

        watchers.append(_watching(_EagerTensorBase, "_numpy", notice))
    elif BACKEND == "jax":
        from jax._src.array import ArrayImpl

        watchers.append(_watching(ArrayImpl, "_value", notice))
    else:
        import torch

        watchers += [_watching(torch.Tensor, name, notice) for name in ("numpy", "tolist")]
        watchers.append(
            _each_torch_operation(lambda x, _: "_local_scalar" in x.__name__ and notice())
        )
    with contextlib.ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher)
        yield reads


def _each_torch_operation(notice):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **(keywords or {}))
            notice(operation, result)
            return result

    return Watcher()


@contextlib.contextmanager
def torch_operations():
    """Gives a list that gets the name of each operation that would launch a kernel."""
    names = []
    with _each_torch_operation(lambda x, _: x.is_view or names.append(x.__name__)):
        yield names


@contextlib.contextmanager
def torch_results_held(shape):
    """Gives a list that gets, after each operation, how many new tensors of a shape are alive."""
    from torch.multiprocessing.reductions import StorageWeakRef

    made, held = [], []

    def notice(operation, result):
        if not (operation.is_view or operation._schema.is_mutable):
            fitting = (x for x in keras.tree.flatten(result) if getattr(x, "shape", None) == shape)
            made.extend(StorageWeakRef(x.untyped_storage()) for x in fitting)
        held.append(sum(not x.expired() for x in made))

    with _each_torch_operation(notice):
        yield held


@contextlib.contextmanager
def compilations():
    """Gives a list that, after the block, has a line for each trace and compilation in it."""
    seen = []
    if BACKEND == "tensorflow":
        from tensorflow.python.framework import func_graph

        def notice_trace(name, *_):
            # tf.data traces small functions for each new iterator or data set, on the host.
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            if not any("/python/data/" in file for file in files):
                seen.append(f"traced {name}")

        with _watching(func_graph, "func_graph_from_py_func", notice_trace), _xla_runs(seen):
            yield seen
    elif BACKEND == "jax":
        import jax

        def listen(event, *_, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(f"compiled {details.get('fun_name')}")

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    else:
        from torch._dynamo.utils import counters

        from keras_demon.backends.torch_tape import Tape

        before = counters["frames"]["total"]
        with _watching(Tape, "__init__", lambda *_: seen.append("recorded a tape")):
            yield seen
        seen += ["compiled a frame"] * (counters["frames"]["total"] - before)


@contextlib.contextmanager
def _xla_runs(seen):
    """XLA compiles again for a new shape without a new trace, and only the profiler is told."""
    from tensorflow.python.profiler.internal._pywrap_profiler import ProfilerSession

    session = ProfilerSession()
    session.start("", {"host_tracer_level": 1, "python_tracer_level": 0, "device_tracer_level": 0})
    try:
        yield
    finally:
        if b"Compiler::RunBackend" in session.stop():
            seen.append("compiled by XLA, once or more")
