"""An optimizer as plain data."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras

from tuning.loop import keras_internals

FUNCTION = {"class_name": "function"}


def describe(optimizer: Any) -> dict[str, Any]:
    """Its class and arguments, as Keras serializes them, but for a function's code.

    A wrapper that scales the loss is left out. Empty if it is no Keras optimizer.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):
            description = dict(keras.saving.serialize_keras_object(optimizer))
    except (NotImplementedError, TypeError):  # A user's schedule need have no config.
        return {"class_name": type(optimizer).__name__, "config": {"learning_rate": FUNCTION}}
    if not hasattr(optimizer, "signature") and keras_internals.rate_is_a_function(optimizer):
        description["config"]["learning_rate"] = dict(FUNCTION)
    for part in list(parts(description)):
        if part["class_name"] in ("__lambda__", "function"):
            part.clear()
            part.update(FUNCTION)
    description["config"].pop("name", None)
    return description


def parts(description: Any) -> Iterator[dict[str, Any]]:
    """The objects in a description: the optimizer, its schedules, and theirs."""
    if isinstance(description, dict):
        if description.get("class_name", "__tuple__") != "__tuple__":
            yield description
        description = list(description.values())
    if isinstance(description, list | tuple):
        for each in description:
            yield from parts(each)
