"""While a trial runs, every call of `keras.Model.fit` that it makes goes to the engine.

A trial's code may make models of its own, and need not pass the tuner's callbacks on.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras

from tuning.loop import keras_internals

Handler: TypeAlias = Callable[[keras.Model, dict[str, Any]], Any]

_SIGNATURE = inspect.signature(keras.Model.fit)
_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("fit", default=None)
_lock = threading.Lock()
_trials = 0


def name_arguments(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `fit`, all by name."""
    bound = _SIGNATURE.bind(None, *positional, **keywords)
    return {name: value for name, value in bound.arguments.items() if value is not None}


@functools.wraps(keras.Model.fit)
def _fit(self: keras.Model, *positional: Any, **keywords: Any) -> Any:
    arguments, handler = name_arguments(positional, keywords), _handler.get()
    if handler is None:
        return keras_internals.stock_fit(self, **arguments)
    token = _handler.set(None)  # A callback's own `fit` is its own affair.
    try:
        return handler(self, arguments)
    finally:
        _handler.reset(token)


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Other threads keep Keras's `fit`."""
    global _trials
    token = _handler.set(handler)
    with _lock:
        _trials, keras.Model.fit = _trials + 1, _fit
    try:
        yield
    finally:
        _handler.reset(token)
        with _lock:
            _trials -= 1
            if not _trials:
                del keras.Model.fit  # It inherits its own.
