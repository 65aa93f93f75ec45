"""The whole state of any optimizer by name, for a checkpoint of one's own."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np

from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.saving.archive import Archive
from keras_demon.saving.entries import Entry, read, shapes_of, whole, write


class Member(NamedTuple):
    """An optimizer or a wrapper, without what it wraps, and how its names begin."""

    optimizer: KerasOptimizer
    prefix: str

    @property
    def archive(self) -> Archive | None:
        archive = getattr(self.optimizer, "archive", None)
        return archive if isinstance(archive, Archive) else None

    def entries(self, hyperparameters: bool = True) -> list[Entry]:
        own = keras_hooks.own_variables(self.optimizer)
        if self.archive:
            entries = self.archive.entries(hyperparameters)
        elif isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            used = (v for v in own if v.name in ("step_counter", "dynamic_scale"))
            entries = [whole(f"loss_scale-{variable.name}", variable) for variable in used]
        else:
            entries = [
                whole(f"variable-{place}", variable)
                for place, variable in enumerate(own)
                if hyperparameters or variable.name != "learning_rate"
            ]
        return [x._replace(names=[self.prefix + name for name in x.names]) for x in entries]


def members(optimizer: KerasOptimizer, prefix: str = "") -> Iterator[Member]:
    """In the order of `optimizer.variables`."""
    yield Member(optimizer, prefix)
    if inner := getattr(optimizer, "inner_optimizer", None):
        is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        yield from members(inner, prefix if is_scaler else f"{prefix}inner-")
    for place, inner in enumerate(getattr(optimizer, "optimizers", ())):
        yield from members(inner, f"{prefix}optimizer-{place}-")


def built_members(optimizer: KerasOptimizer) -> list[Member]:
    if not optimizer.built:
        raise ValueError(
            f"Optimizer {optimizer.name!r} has no state yet. Call "
            "`optimizer.build(model.trainable_variables)` first."
        )
    return list(members(optimizer))


def _entries(optimizer: KerasOptimizer, hyperparameters: bool) -> list[Entry]:
    return [x for member in built_members(optimizer) for x in member.entries(hyperparameters)]


def read_state(optimizer: KerasOptimizer, *, hyperparameters: bool = True) -> dict[str, np.ndarray]:
    """A copy of a built optimizer's state, as `np.savez` takes it. A stock one's goes by position.

    `hyperparameters=False` leaves out their values, the horizon and the plateau callbacks' memory.
    """
    arrays = read(_entries(optimizer, hyperparameters))
    # NumPy's files have no bfloat16, and float32 holds it exactly.
    return {n: np.array(x, "float32" if x.dtype.kind == "V" else None) for n, x in arrays.items()}


def write_state(
    optimizer: KerasOptimizer, arrays: Mapping[str, np.ndarray], *, hyperparameters: bool = True
) -> None:
    """Give a built optimizer what `read_state` returned, whichever run that was from."""
    entries, arrays = _entries(optimizer, hyperparameters), dict(arrays)
    shapes, given = shapes_of(entries), {name: np.shape(x) for name, x in arrays.items()}
    for name in shapes | given:
        if shapes.get(name) != given.get(name):
            there, here = (
                f"of shape {x[name]}" if name in x else "absent" for x in (given, shapes)
            )
            raise ValueError(
                f"The state does not fit optimizer {optimizer.name!r}: {name} is {there} in the "
                f"state, and {here} in the optimizer."
            )
    write(entries, arrays)
    for member in members(optimizer):
        if member.archive:
            member.archive.clock.notice_horizon()
