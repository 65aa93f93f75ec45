"""Batch-norm statistics for weights other than those that were trained."""

import contextlib
import functools
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon import backends
from keras_demon.hooks import keras_hooks
from keras_demon.models import optimizers_of

BATCHES = 50

Inputs = Callable[[], Iterator[Any]]

_training_inputs: weakref.WeakKeyDictionary[keras.Model, Inputs] = weakref.WeakKeyDictionary()


def refresh_batch_norm(model: keras.Model, x: Any, batch_size: int | None = None) -> None:
    """Set each trainable batch norm's statistics to their mean over up to 50 batches of `x`.

    `x` is as for `fit`, which does this by itself. Nothing else in the model changes.

    >>> keras_demon.refresh_batch_norm(model, x)
    """
    Refresher(model)(inputs_of(x, batch_size)())


def inputs_of(x: Any, batch_size: int | None, share: float = 1.0) -> Inputs:
    """Of arrays, a fixed sample from their first `share`, since they may be sorted by class."""

    def sampled() -> Iterator[Any]:
        arrays = keras.tree.map_structure(_as_array, x)
        count, size = math.floor(len(keras.tree.flatten(arrays)[0]) * share), batch_size or 32
        rows = np.random.default_rng(0).permutation(count)
        for batch in np.split(rows, range(size, count, size))[: max(count // size, 1)]:
            yield keras.tree.map_structure(lambda array, batch=batch: array[batch], arrays)

    def streamed() -> Iterator[Any]:
        for batch in keras_hooks.look_through(keras_hooks.data_adapter(x)):
            yield keras.utils.unpack_x_y_sample_weight(batch)[0]

    return sampled if all(hasattr(a, "__array__") for a in keras.tree.flatten(x)) else streamed


@contextlib.contextmanager
def training_on(
    model: keras.Model, x: Any, batch_size: int | None, share: float = 1.0
) -> Iterator[None]:
    """Inside, `training_inputs` knows the model's. A generator can be read only once."""
    if x is not None and not isinstance(x, types.GeneratorType):
        _training_inputs[model] = inputs_of(x, batch_size, share)
    try:
        yield
    finally:
        _training_inputs.pop(model, None)


def training_inputs(model: keras.Model) -> Inputs | None:
    return _training_inputs.get(model)


class Refresher:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.layers = [
            layer
            for layer in keras_hooks.all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]

    @functools.cached_property
    def _statistics(self) -> list[keras.Variable]:
        built = (layer for layer in self.layers if layer.built)
        return [v for layer in built for v in (layer.moving_mean, layer.moving_variance)]

    @functools.cached_property
    def _measure(self) -> Callable[..., Any]:
        variables = self._model.variables

        def measure(values: list[Any], x: Any) -> list[Any]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                self._model(x, training=True)
            return list(map(scope.get_current_value, self._statistics))

        return backends.current().compile_pure(measure)

    def __call__(self, batches: Iterator[Any]) -> None:
        if not self._statistics:
            return
        values = [ops.convert_to_tensor(variable.value) for variable in self._model.variables]
        momenta = [layer.momentum for layer in self.layers]
        try:
            for layer in self.layers:
                layer.momentum = 0.0  # So that it holds one batch's statistics.
            seen = [
                self._measure(values, keras.tree.map_structure(_as_tensor, x))
                for x in itertools.islice(batches, BATCHES)
            ]
        finally:
            for layer, momentum in zip(self.layers, momenta, strict=True):
                layer.momentum = momentum
        if not seen:
            raise ValueError("Batch norm cannot be refreshed: the data set is empty.")
        for variable, *own in zip(self._statistics, *seen, strict=True):
            variable.assign(np.mean(list(map(ops.convert_to_numpy, own)), axis=0))


def _as_array(given: Any) -> Any:
    array = ops.convert_to_numpy(given) if ops.is_tensor(given) else np.asarray(given)
    return array[:, None] if type(given).__name__ == "Series" else array  # As in `fit`.


def _as_tensor(array: Any) -> Any:
    is_float = np.asarray(array).dtype.kind == "f"
    return ops.convert_to_tensor(array, keras.config.floatx() if is_float else None)


@keras_hooks.extend(keras_hooks.trainer_class(), "fit")
def _fit(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Callbacks are not told what the data is."""
    if not optimizers_of(model):
        return stock(model, *args, **kwargs)
    given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    held_out = given.get("validation_data") is None and given.get("validation_split")
    with training_on(model, given.get("x"), given.get("batch_size"), 1 - (held_out or 0)):
        return stock(model, *args, **kwargs)
