"""Every private part of Keras that `tuning` relies on."""

import functools
import inspect
import sys
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.trainers.data_adapters import array_slicing
from keras.src.utils import naming, rng_utils

_STEP_METHODS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")
_LOOP_METHODS = ("make_train_function", "make_test_function")


def symbolic(batch: Any) -> Any:
    def describe(array: Any) -> Any:
        return keras.KerasTensor(array.shape, keras.backend.standardize_dtype(array.dtype))

    return keras.tree.map_structure(describe, batch, none_is_leaf=False)


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables of the layers, the metrics and the optimizer, as `fit` would."""
    model._symbolic_build(data_batch=symbolic(batch))


def _overrides(model: keras.Model, names: tuple[str, ...]) -> bool:
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
        for name in names
    )


def has_own_steps(model: keras.Model) -> bool:
    return _overrides(model, _STEP_METHODS)


def needs_stock_loop(model: keras.Model) -> bool:
    """Whether it runs eagerly, on several devices, or in a way that only Keras's `fit` knows."""
    backend = keras.backend.backend()
    if backend == "torch":
        unusual = model.jit_compile or sys.modules["torch"].distributed.is_initialized()
    elif backend == "jax":
        unusual = not model.jit_compile or keras.config.is_nnx_enabled()
    else:
        unusual = backend != "tensorflow" or model._distribute_strategy is not None
    return bool(
        unusual
        or (model.run_eagerly and backend != "torch")
        or keras.distribution.distribution() is not None
        or keras.config.max_epochs()
        or keras.config.max_steps_per_epoch()
        or _overrides(model, _LOOP_METHODS)
        or (_overrides(model, ("evaluate",)) and not preprocesses(model))
    )


def preprocesses(model: keras.Model) -> bool:
    """A keras-hub task's `fit` and `evaluate` only prepare the data, and then call Keras's."""
    return bool(model.evaluate.__module__ == "keras_hub.src.utils.pipeline_model")


def epoch_logs(model: keras.Model, last_logs: dict[str, Any]) -> dict[str, Any]:
    """The figures of a whole pass, from those that its last step returned."""
    return dict(model._get_metrics_result_or_logs(last_logs) if has_own_steps(model) else last_logs)


def first_epoch(model: keras.Model, initial_epoch: int) -> int:
    """`BackupAndRestore` moves the start of `fit` when training begins."""
    return int(model._initial_epoch or initial_epoch)


def validates(model: keras.Model, epoch: int, validation_freq: Any) -> bool:
    return bool(model._should_eval(epoch, validation_freq))


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given; empty if it was not called."""
    return dict(model._compile_config.config) if model.compiled else {}


def are_arrays(data: Any) -> bool:
    return all(map(array_slicing.can_slice_array, keras.tree.flatten(data)))


def split_off_validation(data: tuple[Any, ...], share: float) -> tuple[Any, Any]:
    return tuple(array_slicing.train_validation_split(data, validation_split=share))


def take_rows(data: Any, rows: Any) -> Any:
    """The same rows of any arrays that `fit` takes, data frames included."""
    sliceable = array_slicing.convert_to_sliceable(data)
    return keras.tree.map_structure(lambda array: array[rows], sliceable, none_is_leaf=False)


def stock_fit(model: keras.Model, **arguments: Any) -> Any:
    """Keras's own `fit`, also while a trial has put another in its place."""
    return super(keras.Model, model).fit(**arguments)


def rate_is_a_function(optimizer: keras.optimizers.Optimizer) -> bool:
    """A stock optimizer's config then holds a made-up number."""
    return inspect.isroutine(optimizer._learning_rate)


def seed_keras(seed: int) -> None:
    """Keras's own share of `set_random_seed`."""
    global_state.set_global_attribute(rng_utils.GLOBAL_RANDOM_SEED, seed)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)


def restart_names() -> None:
    """Number layers and metrics from zero again, so that `precision` is not `precision_1`.

    `clear_session` does so too, but also drops compiled kernels and the user's dtype policy.
    """
    naming.reset_uids()


@functools.cache
def own_attributes() -> frozenset[str]:
    """The attributes that Keras keeps on any model, for its own ends."""
    stops = ("stop_training", "stop_evaluating", "stop_predicting")
    return frozenset([*vars(keras.Model(name="bare")), *stops, "built"])
