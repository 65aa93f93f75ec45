"""Optimizers by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_demon.checks import canonical_name
from keras_demon.optimizer import Optimizer

T = TypeVar("T", bound=type[Optimizer])

_BY_NAME: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {}


def register(name: str, **variants: dict[str, Any]) -> Callable[[T], T]:
    """Make an optimizer known to `get` and to `load_model`. A variant names a set of arguments."""

    def decorate(cls: T) -> T:
        for key, arguments in {name: {}, **variants}.items():
            _BY_NAME[key] = cls, arguments
        return keras.saving.register_keras_serializable("keras_demon")(cls)

    return decorate


def names() -> list[str]:
    """The names that `get` knows."""
    return sorted(_BY_NAME)


def class_of(name: str) -> type[Optimizer]:
    return _BY_NAME[canonical_name("optimizer", name, _BY_NAME)][0]


def get(name: str, /, *, preset: str | None = None, **arguments: Any) -> Optimizer:
    """A new optimizer. `preset` fills in the defaults of "torch", "tensorflow" or "dynet".

    >>> keras_demon.get("sgdm", learning_rate=0.1).momentum
    0.9
    """
    cls, defaults = _BY_NAME[canonical_name("optimizer", name, _BY_NAME)]
    if preset is not None:
        if not cls.presets:
            raise ValueError(f"{cls.__name__} has no presets. Received: preset={preset!r}")
        defaults = cls.presets[canonical_name(f"{name} preset", preset, cls.presets)] | defaults
    return cls(**(defaults | arguments))
