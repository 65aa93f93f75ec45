"""Tells whether two models would be traced into the same program.

Comparing configs is not enough: a tuned value may sit in a closure, a global or an attribute that
no config lists. So this walks every Python object that a trace could read, and writes down all but
the values of variables. Anything that it cannot see into makes it doubtful, and then nothing is
shared. A needless difference costs one compilation; it never costs a result.
"""

import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, MutableSequence, Set
from typing import Any

import keras
import numpy as np

import keras_demon
from keras_demon.arguments import identity
from tuning import storage

_MAX_OBJECTS = 500_000
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range, np.generic)
_IMMUTABLE = (enum.Enum, np.dtype, inspect.Signature, inspect.Parameter)
_IMMUTABLE_NAMES = ("DType", "TensorShape", "dtype", "Size", "_ScalarMeta")
# Code that no `build` redefines. All other code is read, with the globals that it names.
_LIBRARIES = sys.stdlib_module_names.union(
    ("keras", "keras_demon", "keras_hub", "keras_tuner", "numpy", "optree"),
    ("tensorflow", "jax", "jaxlib", "torch"),
)

# What Keras and its backends keep for their own ends: links back up the graph, indexes by id,
# trackers, and second references to the optimizer and to variables.
_BOOKKEEPING = frozenset().union(
    ("_inbound_nodes", "_outbound_nodes", "_nodes", "_functional_layer_ids", "_tracker"),
    ("_compile_config", "_compiled_trainable_state", "_distribution_strategy"),
    ("_torch_params", "_modules", "_parameters"),
)
_CLASS_BOOKKEEPING = frozenset(
    (
        *("__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "_abc_impl"),
        *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__firstlineno__"),
        "_api_export_symbol_id",  # An address, on the public classes of Keras's add-on packages.
    )
)


class Fingerprint:
    """What a walk from `root` found.

    Attributes:
        program: Equal for models that can share a compiled program; None when in doubt.
        stable: Also covers the optimizer's values, and is the same in every process.
        is_random: Some code draws random numbers other than through Keras.
        variables, optimizers: In an order that agrees between models with equal `program`.
    """

    def __init__(self, root: Any) -> None:
        self.variables: list[keras.Variable] = []
        self.optimizers: list[Any] = []
        self._tokens: list[Any] = []
        self._values: list[Any] = []
        self._signatures: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._doubtful = self.is_random = False
        pending = [root]
        while pending and len(self._tokens) < _MAX_OBJECTS:
            parts = list(self._visit(pending.pop()))
            self._tokens.append(len(parts))
            pending += reversed(parts)
        digest = hashlib.sha256(repr(self._tokens).encode()).hexdigest()
        doubtful = self._doubtful or self.is_random or pending
        self.program = None if doubtful else (digest, *self._signatures)
        self.stable = storage.digest([digest, self._values])
        del self._seen, self._tokens

    def _visit(self, item: Any) -> Iterator[Any]:
        """Write down `item`, and yield its parts."""
        note = self._tokens.append
        kind = type(item)
        note(kind.__qualname__)
        if kind in _PLAIN or isinstance(item, (np.generic, *_IMMUTABLE)):
            note(repr(item))
        elif kind is tuple:  # Whether equal tuples are one object is an accident.
            yield from item
        elif id(item) in self._seen:
            note(("again", self._seen[id(item)][0]))
        else:
            self._seen[id(item)] = len(self._seen), item  # Kept alive: its id stays its own.
            yield from self._visit_new(item)

    def _visit_new(self, item: Any) -> Iterator[Any]:
        note, kind = self._tokens.append, type(item)
        if isinstance(item, keras.Variable):
            self.variables.append(item)
            note((tuple(item.shape), item.dtype, item.trainable, item.overwrite_with_gradient))
            yield from (item.regularizer, item.constraint)
        elif isinstance(item, keras.KerasTensor):
            note((item.shape, item.dtype, item.sparse, item.ragged))
        elif isinstance(item, keras_demon.Optimizer):
            self.optimizers.append(item)
            self._signatures.append(item.signature())
            self._values.append(identity(item, as_constructed=False))
            sources = (setting.source for _, setting in item.settings.items())
            yield from (
                s for s in sources if callable(s) and not _is_library(type(s), "keras_demon")
            )
        elif isinstance(item, np.ndarray) or _is_constant_tensor(item):
            note(storage.digest_arrays(keras.ops.convert_to_numpy(item)))
        elif isinstance(item, types.ModuleType):
            note(item.__name__)
        elif isinstance(item, type):
            yield from self._visit_class(item)
        elif isinstance(item, types.FunctionType):
            yield from self._visit_function(item)
        elif isinstance(item, types.CodeType):
            yield from (item.co_code, item.co_names, item.co_consts)
        elif isinstance(item, types.MethodType):
            yield from (item.__func__, item.__self__)
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, property):
            yield item.fget
        elif isinstance(item, staticmethod | classmethod):
            yield item.__func__
        elif isinstance(item, Set) and all(isinstance(each, _PLAIN) for each in item):
            note(sorted(map(repr, item)))
        elif isinstance(item, Mapping) and _is_library(kind):
            yield from item.items()
        elif isinstance(item, tuple | MutableSequence) and _is_library(kind):
            yield from item
        elif kind.__name__ in _IMMUTABLE_NAMES and _is_library(kind):
            note(repr(item))
        elif _is_transparent(kind):
            yield from self._visit_instance(item)
        else:
            self._doubtful = True

    def _visit_instance(self, item: Any) -> Iterator[Any]:
        kind = type(item)
        yield kind
        if isinstance(item, keras.optimizers.Optimizer):
            self._values.append(repr(item.get_config().get("learning_rate")))
        for name, value in vars(item).items():
            if name in _BOOKKEEPING or name.startswith("_self_"):
                continue
            # Keras's layers use these only while building, and they hold the run's seed.
            if isinstance(value, keras.Initializer) and _is_library(kind, "keras"):
                self._values.append(_stable_config(value))
                continue
            yield name, value

    def _visit_class(self, kind: type) -> Iterator[Any]:
        self._tokens.append(kind.__qualname__)
        if _is_library(kind):
            self._tokens.append(kind.__module__)
        else:
            yield kind.__bases__
            yield from (
                (name, value)
                for name, value in vars(kind).items()
                if name not in _CLASS_BOOKKEEPING
            )

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        self._tokens.append(function.__qualname__)
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        reached = [cell.cell_contents for cell in cells]
        if _is_library(function):
            self._tokens.append(function.__module__)
            self.is_random |= _is_random(function, [])
            yield from reached
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield vars(function)
        names = _names(function.__code__)
        self._doubtful |= not {"globals", "eval", "exec"}.isdisjoint(names)
        reached += [function.__globals__[name] for name in names if name in function.__globals__]
        opened = set()
        for item in reached:  # It grows: `config.rate` reaches `config`, and then its `rate`.
            yield item
            if isinstance(item, types.ModuleType) and item not in opened:
                opened.add(item)
                if _is_library(item):
                    self.is_random |= _is_random(item, names)
                else:
                    reached += [vars(item)[name] for name in names if name in vars(item)]


def _is_random(item: Any, names: list[str]) -> bool:
    """Whether a library's function or module, used with `names`, has a hidden random state."""
    words = f"{_module_name(item)} {item.__name__} {' '.join(names)}"
    return not _is_library(item, "keras") and (
        "rand" in words or ("nn" in words and "dropout" in words)
    )


def _names(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _stable_config(initializer: keras.Initializer) -> str:
    try:
        return Fingerprint([type(initializer), initializer.get_config()]).stable
    except NotImplementedError:
        return type(initializer).__qualname__


def _module_name(item: Any) -> str:
    return item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)


def _is_library(item: Any, package: str | None = None) -> bool:
    """Whether a module, class or function comes from `package`, or from any of the libraries."""
    name = _module_name(item).partition(".")[0]
    return name == package if package else name in _LIBRARIES


def _is_transparent(kind: type) -> bool:
    """Whether an instance keeps all its state in its `__dict__`."""
    if issubclass(kind, keras.layers.Layer | keras.optimizers.Optimizer | keras.metrics.Metric):
        return True
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    plain = (
        not _is_library(c) or _is_library(c, "keras") or _is_library(c, "keras_demon")
        for c in kind.__mro__[:-1]
    )
    return (
        kind is not object and all(plain) and not any("__slots__" in vars(c) for c in kind.__mro__)
    )


def _is_constant_tensor(item: Any) -> bool:
    return (
        type(item).__name__ in ("EagerTensor", "ArrayImpl", "Tensor") and item.dtype != "resource"
    )
