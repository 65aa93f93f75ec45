"""Evidence that a call of `fit` would come out as an earlier one did.

It is behaviour: what the data yields, what the steps compute, and the state that they start from.
"""

import contextlib
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_demon import saving
from keras_demon.hooks import keras_hooks
from tuning import storage
from tuning.loop import descriptions, programs, randomness
from tuning.loop.devices import environment
from tuning.loop.digests import digest_values
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays, Feed, Stream
from tuning.loop.programs import Trace
from tuning.loop.stock import StockLoop

_SHAPES_FROM = 8  # Batches.
_REMEMBERED_STREAMS = 4


@dataclass
class Evidence:
    """`facts` are digests. `unchecked` names what else may bear on the result."""

    facts: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)

    def add(self, name: str, fact: Any, otherwise: str = "") -> None:
        if fact is not None:
            self.facts[name] = storage.digest(fact)
        elif otherwise not in self.unchecked:
            self.unchecked.append(otherwise)


class Yield(NamedTuple):
    """What a feed yields.

    Attributes:
        digest: None unless each pass yields the same.
        sample: A batch that is the same in every process, if there is one to be had.
        length: The batches in a pass, if they were counted.
    """

    digest: str | None
    sample: Any
    length: int | None = None


class Streams:
    """Looks at data, and remembers the last few data sets, since every trial may bring them."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int | None], tuple[Any, Yield]] = {}

    def observe(self, feed: Feed, epochs: int, count: bool = False) -> Yield:
        """With `count`, a stream of unknown length is read to its end, unless that uses it up."""
        if isinstance(feed, Arrays):
            return Yield(f"{digest_values(feed.data)} {feed.batch_size}", feed.sample())
        limit = feed.steps_per_epoch and feed.steps_per_epoch * epochs
        key = id(feed.source), limit
        with randomness.undisturbed():
            seen = self._seen.pop(key, (None, None))[1]
            if seen is None or (seen.digest and not _starts_with(feed, seen.sample)):
                seen = _observe(feed, limit)
            if count and not (seen.length or feed.steps or _is_generator(feed)):
                seen = seen._replace(length=sum(1 for _ in _batches(feed, None)))
        if feed.source is not None:
            self._seen[key] = feed.source, seen  # Kept alive, its id stays its own.
            self._seen = dict(list(self._seen.items())[-_REMEMBERED_STREAMS:])
        return seen


def _is_generator(feed: Stream) -> bool:
    return isinstance(feed.source, types.GeneratorType)


def _batches(feed: Stream, limit: int | None) -> Iterator[Any]:
    return itertools.islice(keras_hooks.look_through(feed.adapter), limit)


def _starts_with(feed: Stream, sample: Any) -> bool:
    return digest_values(feed.sample()) == digest_values(sample)


def _observe(feed: Stream, limit: int | None) -> Yield:
    """A generator can be read only once, and a `PyDataset` may change between any two epochs."""
    hooks = ("on_epoch_begin", "on_epoch_end")
    changes = isinstance(feed.source, keras.utils.PyDataset) and any(
        getattr(type(feed.source), hook) is not getattr(keras.utils.PyDataset, hook)
        for hook in hooks
    )
    # Under a strategy, and with some ragged batches, there are no arrays to look at.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        first = list(_batches(feed, 2 if _is_generator(feed) else _SHAPES_FROM))
        if not (_is_generator(feed) or changes) and _starts_with(feed, first[0]):
            digests = list(map(digest_values, _batches(feed, limit)))
            again = map(digest_values, _batches(feed, limit))
            if feed.source is None or all(a == b for a, b in itertools.zip_longest(digests, again)):
                return Yield(storage.digest(digests), first[0], None if limit else len(digests))
        blanks = [keras.tree.map_structure(np.zeros_like, batch) for batch in first[:-1] or first]
        return Yield(None, blanks[0] if len(set(map(digest_values, blanks))) == 1 else None)
    return Yield(None, None)


def trace(loop: Loop | StockLoop, training: bool, sample: Any) -> Trace:
    if isinstance(loop, Loop):
        # If the fault is the model's and not the sample's, training will show it.
        with contextlib.suppress(Exception):
            return loop.steps(training).trace(sample)
    return Trace(None)


def of_state(model: keras.Model) -> Evidence:
    """The values that training starts from."""
    evidence, optimizers = Evidence(), programs.held_optimizers(model)
    evidence.add("versions", [environment()[name] for name in ("keras-demon", "backend")])
    evidence.add("weights", digest_values(model.variables))
    arguments = list(map(descriptions.describe, optimizers or [model.optimizer]))
    evidence.add("optimizer", [arguments, digest_values(list(map(saving.read_state, optimizers)))])
    evidence.add("treatments", programs.treatments(model))
    return evidence


def digest_arguments(arguments: Any) -> str:
    """Of the arrays and plain values among them. Of anything else, only the type is taken."""

    def describe(item: Any) -> Any:
        if isinstance(item, bool | int | float | str | None):
            return item
        dense = hasattr(item, "__array__") and None not in getattr(item, "shape", ())
        return digest_values([item]) if dense else type(item).__name__

    def walk(item: Any) -> Any:
        if isinstance(item, dict):
            return sorted([str(key), walk(value)] for key, value in item.items())
        return list(map(walk, item)) if isinstance(item, list | tuple) else describe(item)

    return storage.digest(walk(arguments))
