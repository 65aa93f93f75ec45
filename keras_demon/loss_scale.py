"""Dynamic loss scaling that all replicas agree on, and that the host need not wait for.

`compile` makes Keras's wrapper by itself, so that class is extended, for our optimizers alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_demon import backends
from keras_demon.hooks import keras_hooks
from keras_demon.models import optimizers_of
from keras_demon.optimizer import Optimizer
from keras_demon.tensors import Tensor, Variable

Scaler: TypeAlias = keras.optimizers.LossScaleOptimizer


@keras.saving.register_keras_serializable("keras_demon")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's wrapper, but an overflow on any replica skips the step and lowers the scale.

    Round a keras-demon optimizer, Keras's own does that too. Round any other, it looks at the
    first replica alone.

    >>> model.compile(keras_demon.LossScaleOptimizer(keras.optimizers.Adam()), loss="mse")
    """


@keras_hooks.extend(Scaler, "check_finite")
def _check_finite(stock: Callable[..., Tensor], scaler: Scaler, grads: Sequence[Tensor]) -> Tensor:
    if not (isinstance(scaler, LossScaleOptimizer) or optimizers_of(scaler)):
        return stock(scaler, grads)
    backend = backends.current()
    finite = stock(scaler, list(map(backend.numbers_in, grads)))
    return ops.logical_not(backend.on_any_replica(ops.logical_not(finite)))


@keras_hooks.extend(Scaler, "apply")
def _apply(
    stock: Callable[..., None],
    scaler: Scaler,
    grads: Sequence[Tensor],
    trainable_variables: Sequence[Variable] | None = None,
) -> None:
    if not isinstance(inner := scaler.inner_optimizer, Optimizer):
        stock(scaler, grads, trainable_variables)
    elif len(grads):
        step = functools.partial(_scaled_step, scaler, inner, grads, trainable_variables)
        inner.backend.call_untouched(step)


@keras_hooks.extend(Scaler, "stateless_apply")
def _stateless_apply(stock: Callable[..., Any], scaler: Scaler, *args: Any, **kwargs: Any) -> Any:
    ours = isinstance(scaler.inner_optimizer, Optimizer)
    return (keras.optimizers.Optimizer.stateless_apply if ours else stock)(scaler, *args, **kwargs)


def _scaled_step(
    scaler: Scaler, inner: Optimizer, grads: Sequence[Tensor], weights: Sequence[Variable] | None
) -> None:
    """Keras's logic, with a selection wherever that has a branch."""
    if weights is not None and not scaler.built:
        with inner.backend.variable_scope():
            scaler.build(list(weights))
    if not scaler.built:
        raise ValueError("Pass `trainable_variables`, or call `optimizer.build` first.")
    finite, scale = scaler.check_finite(grads), ops.convert_to_tensor(scaler.dynamic_scale)
    known = inner.state.weights if weights is None else weights
    overwritten = {i for i, w in enumerate(known) if getattr(w, "overwrite_with_gradient", False)}
    unscaled = [
        g if g is None or i in overwritten else ops.divide(g, scale) for i, g in enumerate(grads)
    ]
    inner.apply_if(finite, unscaled, weights)
    streak = ops.convert_to_tensor(scaler.step_counter) + 1
    waits = streak < scaler.dynamic_growth_steps
    scaler.dynamic_scale.assign(ops.where(finite, ops.where(waits, scale, 2 * scale), scale / 2))
    scaler.step_counter.assign(streak * ops.cast(ops.logical_and(finite, waits), streak.dtype))
