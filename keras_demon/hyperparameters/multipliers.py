"""A multiplier of the learning rate for each weight."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_demon.backends.variables import Variables
from keras_demon.checks import NON_NEGATIVE, check_pattern
from keras_demon.tensors import Variable, is_weight, path_of, without_model, working_dtype

# From a pattern, a layer, a weight or a list of layers and weights to a number.
Given: TypeAlias = Mapping[Any, float] | Iterable[tuple[Any, float]]


class _Entry(NamedTuple):
    """Either a pattern, or some weights. One that was saved knows them by their paths alone."""

    multiplier: float
    pattern: str | None = None
    paths: Sequence[str] = ()
    weights: Sequence[Variable] = ()


class Multipliers:
    """The first entry that matches a weight gives its multiplier, and otherwise it is 1."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._entries: list[_Entry] | None = None
        self._weights: list[Variable] = []
        self._by_position: list[float] | None = None  # As they were when the config was made.
        self.variable: Variable | None = None

    @property
    def are_on(self) -> bool:
        return self._entries is not None

    def set(self, given: Given) -> None:
        if self._variables.are_final and not self.are_on:
            raise TypeError(
                "This optimizer was built without rate multipliers, so a compiled step would "
                "ignore them. Construct it with `rate_multipliers={}` to set them later."
            )
        self._adopt(list(map(_parse, _pairs(given))), None)

    def take(self, other: "Multipliers") -> None:
        if other._entries is not None:
            self._adopt(other._entries, other.values() or other._by_position)

    def _adopt(self, entries: list[_Entry], by_position: list[float] | None) -> None:
        if self.variable is not None:
            self.variable.assign(_resolve(entries, by_position, self._weights))
        self._entries, self._by_position = entries, by_position

    def check(self, weights: list[Variable]) -> None:
        if self._entries is not None:
            _resolve(self._entries, self._by_position, weights)

    def build(self, weights: list[Variable]) -> None:
        if self._entries is not None:
            self._weights, values = weights, _resolve(self._entries, self._by_position, weights)
            self.variable = self._variables.add("rate_multipliers", values, working_dtype())

    def values(self) -> list[float]:
        """One for each weight, once it is built."""
        return [] if self.variable is None else [float(str(x)) for x in self.variable.numpy()]

    def describe(self) -> str:
        """Without the layers' names, which may differ in the process that resumes a run."""
        return repr([(entry.pattern, entry.multiplier) for entry in self._entries or ()])

    def get_config(self) -> dict[str, Any]:
        if self._entries is None:
            return {}
        pairs = [
            [list(x.paths) if x.pattern is None else x.pattern, x.multiplier] for x in self._entries
        ]
        by_position = self.values() or self._by_position
        return {"rate_multipliers": pairs} | (
            {"multiplier_list": by_position} if by_position else {}
        )

    def recall(self, by_position: list[float] | None) -> None:
        self._by_position = by_position


def _pairs(given: Any) -> list[Any]:
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise ValueError(
            "`rate_multipliers` must be a dict, or a list of pairs, from patterns or layers to "
            f"numbers. Received: rate_multipliers={given!r}"
        )
    return list(pairs)


def _parse(pair: tuple[Any, Any]) -> _Entry:
    key, multiplier = pair[0], NON_NEGATIVE.check("rate_multipliers", pair[1])
    if isinstance(key, str):
        return _Entry(multiplier, check_pattern("rate_multipliers", key))
    if isinstance(key, list | tuple) and all(isinstance(part, str) for part in key):
        return _Entry(multiplier, paths=key)
    weights = list(_weights_in(key))
    return _Entry(multiplier, paths=list(map(path_of, weights)), weights=weights)


def _weights_in(key: Any) -> Iterator[Variable]:
    if isinstance(key, list | tuple):
        for part in key:
            yield from _weights_in(part)
    elif isinstance(key, keras.Layer):
        if not (key.built or key.weights):
            raise ValueError(
                f"Layer {key.name!r} in `rate_multipliers` has no weights yet. Build the model "
                "first, or name the layer by a pattern."
            )
        yield from key.weights
    elif is_weight(key):
        yield key
    else:
        raise ValueError(
            f"A key of `rate_multipliers` must be a pattern, a layer or a weight. Received: {key!r}"
        )


def _resolve(
    entries: list[_Entry], by_position: list[float] | None, weights: list[Variable]
) -> np.ndarray:
    if by_position is not None and len(by_position) == len(weights):
        return np.array(by_position)
    paths, places = list(map(path_of, weights)), {id(w): i for i, w in enumerate(weights)}
    # If it holds none of the weights themselves, the model is a copy of the one that they are in.
    by_identity = any(id(weight) in places for entry in entries for weight in entry.weights)

    def matches(entry: _Entry) -> list[int]:
        if entry.pattern is not None:
            return [i for i, path in enumerate(paths) if re.search(entry.pattern, path)]
        if by_identity:
            return [places[id(weight)] for weight in entry.weights if id(weight) in places]
        return _places_of(entry.paths, paths)

    matched = list(map(matches, entries))
    if by_position is None:  # Else layers were frozen before a save, which is no mistake.
        _check_matches(entries, matched, paths)
    values = np.ones(len(weights))
    for entry, found in reversed(list(zip(entries, matched, strict=True))):
        values[found] = entry.multiplier
    return values


def _places_of(wanted: Sequence[str], paths: list[str]) -> list[int]:
    whole, tails = set(wanted), set(map(without_model, wanted))
    exact = [i for i, path in enumerate(paths) if path in whole]
    return exact or [
        i for i, path in enumerate(paths) if {path, without_model(path)} & (whole | tails)
    ]


def _check_matches(entries: list[_Entry], matched: list[list[int]], paths: list[str]) -> None:
    known = f"The optimizer's weights are {', '.join(paths[:8])}{', ...' * (len(paths) > 8)}."
    for entry, found in zip(entries, matched, strict=True):
        if entry.pattern is not None and not found:
            raise ValueError(f"{entry.pattern!r} in `rate_multipliers` matches no weight. {known}")
        if entry.pattern is None and len(found) > len(entry.paths):
            raise ValueError(
                f"`rate_multipliers` comes from a copy of this model, and several weights here "
                f"have the path {entry.paths[0]}. Give it this model's own layers."
            )
    trained = any(weight.trainable for entry in entries for weight in entry.weights)
    if trained and not any(x for e, x in zip(entries, matched, strict=True) if e.pattern is None):
        raise ValueError(f"The layers in `rate_multipliers` belong to another model. {known}")


def layerwise_decay(model: Any, factor: float) -> dict[keras.Layer, float]:
    """`rate_multipliers` of 1 for the last layer, `factor` for the one before, and so on.

    Nested models count layer by layer, and any other layer, such as a transformer block, as one.
    A normalisation shares the multiplier of the layer before it. To group them yourself, pass a
    list of layers, or of lists of layers, in place of the model.

    >>> net = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(3))])
    >>> multipliers = keras_demon.layerwise_decay(net, 0.5)
    >>> list(multipliers.values())
    [0.25, 0.5, 1.0]
    >>> net.compile(keras_demon.DemonAdam(rate_multipliers=multipliers), loss="mse")
    """
    factor = NON_NEGATIVE.check("factor", factor)
    if isinstance(model, keras.Model):
        groups = _depths(model)
    elif isinstance(model, list | tuple):
        groups = [list(x) if isinstance(x, list | tuple) else [x] for x in model]
    else:
        raise ValueError(f"`model` must be a model or a list of layers. Received: model={model!r}")
    multipliers: dict[keras.Layer, float] = {}
    for depth, group in enumerate(groups, 1):
        for layer in group:
            multipliers.setdefault(layer, factor ** (len(groups) - depth))
    return multipliers


def _depths(model: keras.Model) -> list[list[keras.Layer]]:
    groups: list[list[keras.Layer]] = []
    for layer in _layers(model):
        if groups and all(len(weight.shape) < 2 for weight in layer.weights):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    if not groups:
        raise ValueError(f"Model {model.name!r} has no weights yet. Build it first.")
    return groups


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers(layer)
        elif layer.weights:
            yield layer
