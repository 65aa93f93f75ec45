"""TensorFlow: a graph packs and sums the gradients, and XLA applies them."""

import contextlib
import platform
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_demon.backends.base import (
    Backend,
    F,
    Program,
    Replicas,
    Runner,
    Scalars,
    Site,
    T,
    Target,
    select,
)
from keras_demon.backends.tensorflow_replicas import TensorFlowReplicas, as_function, unwrap
from keras_demon.hooks import tensorflow_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.tensors import Shape, Tensor, Variable

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
_SCOPE_ADVICE = "Create the model and the optimizer inside the same `with strategy.scope():`."


def _use_xla(target: Target) -> bool:
    if target.jit_compile != "auto":
        return bool(target.jit_compile)
    if target.decomposes and not tf.config.list_logical_devices("GPU"):
        return False  # TensorFlow's own kernels are as fast, and start at once.
    # The two cases in which Keras turns XLA down.
    apple_gpu = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
    return not (apple_gpu or tensorflow_hooks.is_op_determinism_enabled())


def _for_eager_calls(program: Program, one_device: bool) -> Program:
    """`tf.function` takes longer to inspect a small gradient than XLA takes to apply it."""
    function = as_function(program, reduce_retracing=True)  # The number of slices varies.
    by_dtypes: dict[tuple[Any, ...], Any] = {}

    def call(gradients: list[list[Tensor]], given: Scalars) -> None:
        flat = [*gradients[0], *(given[name] for name in sorted(given))]
        dense = all(isinstance(x, tf.Tensor) for x in flat)
        if not (dense and one_device) or tf.config.functions_run_eagerly():
            return function(gradients, given)
        dtypes = tuple(x.dtype for x in flat)  # The shapes are the weights'.
        if dtypes not in by_dtypes:
            by_dtypes[dtypes] = function.get_concrete_function(gradients, given)
        tensorflow_hooks.call_flat(by_dtypes[dtypes], flat)

    return call


def _current_strategy() -> Any:
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            f"keras-demon does not support {type(strategy).__name__}. Use MirroredStrategy, "
            "MultiWorkerMirroredStrategy or OneDeviceStrategy."
        )
    return strategy


class TensorFlowBackend(Backend):
    branches_on_host = False

    def __init__(self) -> None:
        self._strategy = _current_strategy()
        self._count = self._strategy.num_replicas_in_sync
        self._parts: dict[str, tensorflow_hooks.CheckpointPart] = {}

    def compile_pure(self, function: F) -> F:
        return tf.function(function, reduce_retracing=True)

    def runner(self, make_program: Callable[[Replicas], Program], target: Target) -> Runner:
        strategy, xla = self._strategy, _use_xla(target)
        local = range(len(strategy.extended.worker_devices) if self._count > 1 else 1)
        together = make_program(TensorFlowReplicas(strategy, local, xla))
        traced = _for_eager_calls(together, one_device=self._count == 1)
        alone: dict[int, Program] = {}

        def run_together(gradients: list[list[Tensor]], given: Scalars) -> None:
            eager = tf.executing_eagerly() and target.jit_compile is not False
            (traced if eager else together)(gradients, given)

        def merged(_: Any, gradients: list[Tensor], given: Scalars) -> None:
            unpack = strategy.experimental_local_results
            copies = zip(*(_for_each(unpack(x), len(local)) for x in gradients), strict=True)
            first = {name: unpack(value)[0] for name, value in given.items()}
            run_together([list(own) for own in copies], first)

        def run(gradients: list[Tensor], given: Scalars) -> None:
            self._check_caller()
            if self._count == 1:
                run_together([gradients], given)
            elif not self._in_replica():
                # One gradient for the whole model: each replica brings an equal share.
                with strategy.scope():
                    merged(strategy, [tf.scalar_mul(1 / self._count, g) for g in gradients], given)
            elif not tensorflow_hooks.strategy_supports_no_merge_call():
                tf.distribute.get_replica_context().merge_call(merged, (gradients, given))
            else:
                replica = tf.distribute.get_replica_context().replica_id_in_sync_group
                index = int(tf.get_static_value(replica)) % len(local)
                if index not in alone:
                    alone[index] = make_program(TensorFlowReplicas(strategy, [index], xla))
                alone[index]([gradients], given)

        return run

    def _in_replica(self) -> bool:
        return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()

    def _check_caller(self) -> None:
        if tf.distribute.has_strategy():
            self._check_same(_current_strategy(), "is used under")

    def _check_same(self, other: Any, relation: str) -> None:
        if other is not self._strategy and max(self._count, other.num_replicas_in_sync) > 1:
            raise ValueError(
                f"The optimizer was created under {_describe(self._strategy)}, but {relation} "
                f"{_describe(other)}. {_SCOPE_ADVICE}"
            )

    def check_placement(self, weights: list[Variable]) -> None:
        self._check_caller()
        for weight in map(unwrap, weights):
            mirrored = isinstance(weight, tf.distribute.DistributedValues)
            strategy = weight.distribute_strategy if mirrored else _NoStrategy
            self._check_same(strategy, f"the weight {weight.name} under")

    def call_untouched(self, function: Callable[[], T]) -> T:
        return tf.autograph.experimental.do_not_convert(function)()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if isinstance(gradient, tf.IndexedSlices):
            if not gradient.values.shape[1:].is_compatible_with(shape[1:]):
                return None
            values = tf.ensure_shape(gradient.values, (None, *shape[1:]))
            indices = tf.ensure_shape(gradient.indices, (None,))
            return tf.IndexedSlices(values, indices, tf.constant(shape))
        if not isinstance(gradient, tf.Tensor):
            gradient = tf.convert_to_tensor(gradient)
        if gradient.shape == shape:
            return gradient
        return (
            tf.ensure_shape(gradient, shape) if gradient.shape.is_compatible_with(shape) else None
        )

    def constrain(self, weights: list[Variable], moved: Tensor | None) -> None:
        def constrain_copies(strategy: Any, moved: Tensor | None) -> None:
            go = strategy.experimental_local_results(moved)[0]
            for weight in weights:
                strategy.extended.update(
                    unwrap(weight),
                    lambda own, constraint: own.assign(select(go, constraint(own), own)),
                    args=(weight.constraint,),
                    group=False,
                )

        if self._count == 1:
            super().constrain(weights, moved)
        elif self._in_replica():
            tensorflow_hooks.maybe_merge_call(constrain_copies, self._strategy, moved)
        else:
            constrain_copies(self._strategy, moved)

    def is_concrete(self, value: Tensor) -> bool:
        return tf.executing_eagerly()

    def site_of(self, variable: Variable) -> Site:
        return unwrap(variable).device if self._count == 1 else None

    @contextlib.contextmanager
    def variable_scope(self, beside: Variable = None) -> Iterator[None]:
        with tf.init_scope(), contextlib.ExitStack() as stack:
            if not tf.distribute.has_strategy():
                stack.enter_context(self._strategy.scope())
            if beside is not None and self._count == 1:
                stack.enter_context(tf.device(self.site_of(beside)))
            yield

    def offer_to_checkpoints(
        self,
        owner: KerasOptimizer,
        name: str,
        read: Callable[[], dict[str, Any]],
        write: Callable[[Mapping[str, Any]], None],
    ) -> bool:
        self._parts[name] = tensorflow_hooks.CheckpointPart(read, write)
        tensorflow_hooks.show_to_checkpoints(owner, self._parts)
        return self._parts[name].was_restored

    def numbers_in(self, gradient: Any) -> Tensor:
        return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient

    def on_any_replica(self, flag: Tensor) -> Tensor:
        if self._count == 1 or not self._in_replica():
            return flag
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(flag, "float32")) > 0


class _NoStrategy:
    num_replicas_in_sync = 1


def _describe(strategy: Any) -> str:
    return f"a {type(strategy).__name__}" if isinstance(strategy, _SUPPORTED) else "no strategy"


def _for_each(copies: tuple[Tensor, ...], count: int) -> tuple[Tensor, ...]:
    """TensorFlow passes a value that all replicas share only once."""
    return copies * count if len(copies) == 1 else copies
