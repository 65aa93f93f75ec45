"""Every use of a private part of Keras. If one changes, the error says so."""

import contextlib
import copy
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras

from keras_demon.tensors import Tensor, Variable

if TYPE_CHECKING:

    class KerasOptimizer:
        """Keras has no annotations, and mypy allows any attribute on a subclass of the unknown."""

        name: str
        built: bool
        use_ema: bool
        ema_overwrite_frequency: int | None
        loss_scale_factor: float | None
        gradient_accumulation_steps: int | None
        iterations: Variable
        variables: list[Variable]

        def __init__(self, **arguments: Any) -> None: ...
        def build(self, variables: Sequence[Variable]) -> None: ...
        def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, Variable]]) -> Any: ...
        def stateless_apply(
            self, optimizer_variables: Any, grads: Any, trainable_variables: Any
        ) -> tuple[list[Tensor], list[Tensor]]: ...
        def scale_loss(self, loss: Tensor) -> Tensor: ...
        def exclude_from_weight_decay(
            self, var_list: Any = None, var_names: Any = None
        ) -> None: ...
        def finalize_variable_values(self, var_list: Sequence[Variable]) -> None: ...
        def set_weights(self, weights: Sequence[Any]) -> None: ...
        def get_config(self) -> dict[str, Any]: ...
else:
    KerasOptimizer = keras.optimizers.Optimizer


def _private(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _changed(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"keras-demon does not support Keras {keras.__version__}: it relies on `{name}`, which is "
        "gone or has changed. Upgrade keras-demon, or install another version of Keras."
    )


def check_after_build(optimizer: KerasOptimizer, weights: list[Variable], own: Variable) -> None:
    """A private part that kept its name, but means another thing now, could update wrongly."""
    counter, averages = apply_counter(optimizer), moving_averages(optimizer)
    expectations = {
        "_trainable_variables": list(map(id, built_weights(optimizer))) == list(map(id, weights)),
        "_get_variable_index": all(
            weights[index] is weight
            for index, weight in zip(weight_indices(optimizer, weights), weights, strict=True)
        ),
        "_iterations": any(variable is counter for variable in optimizer.variables),
        "_track_variable": any(variable is own for variable in optimizer.variables),
        "_model_variables_moving_average": len(averages) == len(weights) * optimizer.use_ema
        and all(x is None or x.shape == w.shape for x, w in zip(averages, weights, strict=False)),
    }
    for name, holds in expectations.items():
        if not holds:
            raise _changed(f"Optimizer.{name}")


def apply_counter(optimizer: KerasOptimizer) -> Variable:
    """Counts calls of `apply`; the public `iterations` counts updates."""
    return _private(optimizer, "_iterations")


def own_variables(optimizer: KerasOptimizer) -> list[Variable]:
    """Without those of the optimizers that it wraps."""
    return list(_private(optimizer, "_variables"))


def built_weights(optimizer: KerasOptimizer) -> list[Variable]:
    return list(_private(optimizer, "_trainable_variables"))


def weight_indices(optimizer: KerasOptimizer, weights: list[Variable]) -> list[int]:
    _private(optimizer, "_check_variables_are_known")(weights)
    return list(map(_private(optimizer, "_get_variable_index"), weights))


def decays(optimizer: KerasOptimizer, weight: Variable) -> bool:
    return _private(optimizer, "_use_weight_decay")(weight)


def decay_exclusions(optimizer: KerasOptimizer) -> tuple[list[str], set[Any]]:
    """What `exclude_from_weight_decay` was given: name patterns, and the keys of weights."""
    pattern = _private(optimizer, "_exclude_from_weight_decay_pattern")
    keys = _private(optimizer, "_exclude_from_weight_decay")
    return [pattern.pattern] if pattern else [], set(keys)


def copy_decay_exclusions(source: KerasOptimizer, target: KerasOptimizer) -> None:
    for name in ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay"):
        # A stock optimizer has these only once it has been given exclusions.
        setattr(target, name, copy.copy(getattr(source, name, _private(target, name))))


def moving_averages(optimizer: KerasOptimizer) -> list[Variable | None]:
    """One per weight. They stay Keras's own, since `SwapEMAWeights` reaches for them."""
    if not optimizer.use_ema:
        return []
    return list(_private(optimizer, "_model_variables_moving_average"))


def layout(weight: Variable) -> Any:
    """How `keras.distribution` shards the weight, or None."""
    return _private(weight, "_layout") if isinstance(weight, keras.Variable) else None


def track(optimizer: KerasOptimizer, variable: Variable) -> None:
    _private(optimizer, "_track_variable")(variable)


def untrack(optimizer: KerasOptimizer, variable: Variable) -> None:
    _private(optimizer, "_untrack_variable")(variable)


@contextlib.contextmanager
def without_stock_accumulators(optimizer: KerasOptimizer) -> Iterator[None]:
    """Stock `build` makes accumulators in the weights' precision, shared between replicas."""
    steps, optimizer.gradient_accumulation_steps = optimizer.gradient_accumulation_steps, None
    try:
        yield
    finally:
        optimizer.gradient_accumulation_steps = steps


def higher_is_better(model: keras.Model, monitor: str, mode: str) -> bool:
    """The direction that Keras's own callbacks would take for this metric."""
    judge = keras.callbacks.EarlyStopping(monitor, mode=mode)
    judge.set_model(model)
    _private(judge, "_set_monitor_op")()
    return bool(judge.monitor_op(1.0, 0.0))


def extend(cls: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a public method of Keras's with a function that takes that method first."""
    stock = _private(cls, name)

    def install(function: Callable[..., Any]) -> None:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        setattr(cls, name, method)

    return install


def skip_to_epoch(model: keras.Model, epoch: int) -> None:
    """Make the running `fit` start at `epoch`, as `BackupAndRestore` does."""
    _private(model, "_initial_epoch")
    model._initial_epoch = epoch


def learning_rate_source(stock_optimizer: KerasOptimizer) -> Any:
    """Its variable, schedule or function; the public attribute gives only the current value."""
    return _private(stock_optimizer, "_learning_rate")


def config_without_rate(stock_optimizer: KerasOptimizer) -> dict[str, Any]:
    """`get_config` fails on a schedule that has no config, as those in tutorials often have not."""
    rate, attributes = learning_rate_source(stock_optimizer), vars(stock_optimizer)
    attributes["_learning_rate"] = None
    try:
        return stock_optimizer.get_config()
    finally:
        attributes["_learning_rate"] = rate


def keep_model_usable() -> None:
    """Before an error leaves the first step of `fit`, let the user call `fit` again.

    On JAX, `fit` empties the model's variables and refills them only from a finished step. On
    TensorFlow, a function whose first trace failed refuses to create the remaining variables.
    """
    parts = ("trainable", "non_trainable", "optimizer", "metrics")
    for frame, _ in traceback.walk_stack(None):
        model, state = frame.f_locals.get("self"), frame.f_locals.get("state")
        if frame.f_code.co_name == "fit" and isinstance(model, keras.Model):
            model.train_function = None
            if hasattr(model, "_jax_state_synced") and state:
                model._jax_state = {f"{p}_variables": x for p, x in zip(parts, state, strict=True)}


def _in_module(module: str, name: str) -> Any:
    if module not in sys.modules:
        raise _changed(module)
    return _private(sys.modules[module], name)


def in_stateless_scope() -> bool:
    return _in_module("keras.src.backend.common.stateless_scope", "in_stateless_scope")()


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model, and those inside it at any depth."""
    return list(_private(model, "_flatten_layers")())


def trainer_class() -> type:
    """The backend's, from which a model inherits `fit`."""
    return next(cls for cls in keras.Model.mro() if "fit" in vars(cls))


def data_adapter(*data: Any, **options: Any) -> Any:
    """Keras's reader of `x, y, sample_weight`, whatever their kind."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`shuffle=True` was passed")
        return _in_module("keras.src.trainers.data_adapters", "get_data_adapter")(*data, **options)


def look_through(adapter: Any) -> Iterator[Any]:
    """An adapter's batches as arrays, without telling a `PyDataset` that an epoch has passed."""
    if hasattr(adapter, "py_dataset"):
        return map(_private(adapter, "_standardize_batch"), adapter.py_dataset)
    return iter(adapter.get_numpy_iterator())


def stored_value(variable: Variable) -> Any:
    return _private(variable, "_value")


def check_stored_value(variable: Variable) -> None:
    """On torch, the update writes into such tensors."""
    if stored_value(variable) is not variable.value:
        raise _changed("Variable._value")
