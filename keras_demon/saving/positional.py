"""Reads lists in the order of `optimizer.variables` in keras-demon 0.1. That order is frozen."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.saving.archive import BEFORE_FORMAT_2, Archive, weight_name
from keras_demon.saving.entries import Entry, shapes_of, whole
from keras_demon.saving.named import Member, built_members, read_state
from keras_demon.update.state import State


def name_positional_state(
    optimizer: KerasOptimizer, values: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """From the values of `optimizer.variables` in keras-demon 0.1 to what `write_state` takes."""
    layout = [entry for member in built_members(optimizer) for entry in _layout(member)]
    sizes = [sum(map(math.prod, entry.shapes)) for entry in layout]
    alone = [
        (e.shapes[0], np.shape(x))
        for e, x in zip(layout, values, strict=False)
        if len(e.shapes) == 1
    ]
    if sizes != list(map(np.size, values)) or any(ours != theirs for ours, theirs in alone):
        raise ValueError(
            f"The {len(values)} values do not fit optimizer {optimizer.name!r}, for which "
            f"keras-demon 0.1 stored {len(layout)} with these sizes: {sizes}."
        )
    state = read_state(optimizer)
    for member in built_members(optimizer):
        state |= {member.prefix + n: x for n, x in BEFORE_FORMAT_2.items() if member.archive}
    for entry, value in zip(layout, values, strict=True):
        state |= {name: part for name, part in entry.split(value).items() if name in state}
    return state


def _layout(member: Member) -> list[Entry]:
    if archive := member.archive:
        shapes = shapes_of(archive.entries())
        groups = _variables_of_format_1(archive)
        return [Entry(None, [member.prefix + n for n in x], [shapes[n] for n in x]) for x in groups]
    named = {id(entry.variable): entry for entry in member.entries()}
    return [named.get(id(v), whole("", v)) for v in keras_hooks.own_variables(member.optimizer)]


def _variables_of_format_1(archive: Archive) -> Iterator[list[str]]:
    """The names of what each variable held."""
    yield from (["calls"], ["horizon_start"], ["horizon"], ["plateaus"])
    for name, binding in archive.hyperparameters.items():
        if binding.variable is not None:
            yield [f"hyperparameter-{name}"]
    if (state := archive.state) is None:
        return
    for index, average in enumerate(state.averages):
        if average is not None:
            yield [weight_name(index, "moving_average")]
    yield from ([f"statistic-{name}"] for name in state.statistics)
    for indices in _packs_of_format_1(state):
        block = state.block_of[indices[0]]
        for slot in [*block.slots, *["accumulator"] * (block.accumulator is not None)]:
            yield [weight_name(index, slot) for index in indices]


def _packs_of_format_1(state: State) -> list[list[int]]:
    alone, small = [], defaultdict(list)
    for block in state.blocks:
        for index, shape in zip(block.indices, block.shapes, strict=True):
            if (
                math.prod(shape) > 4096
                or block.overwritten
                or keras_hooks.layout(state.weights[index])
            ):
                alone.append([index])
            else:
                small[block.kind.weight_dtype, block.kind.decays, block.kind.site].append(index)
    for indices in small.values():
        alone += [sorted(indices)] if len(indices) >= 8 else [[index] for index in indices]
    return sorted(alone)
