"""Keras's wrappers store, by position, all the variables of the optimizers inside them too. That
would tie a file to the packing, so round one of ours they leave the storing to that one."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.saving.archive import Archive
from keras_demon.saving.named import Member, members
from keras_demon.tensors import dtype_of


def _hand_over(wrapper: KerasOptimizer) -> Archive | None:
    """Keras saves and loads an inner optimizer after its wrapper, under a path of its own."""
    archive = next(filter(None, (member.archive for member in members(wrapper))), None)
    if archive:
        archive.wrappers[type(wrapper)] = Member(wrapper, "wrapper-").entries
    return archive


def _save(stock: Callable[..., None], wrapper: KerasOptimizer, store: Any) -> None:
    if not _hand_over(wrapper):
        stock(wrapper, store)


def _load(stock: Callable[..., None], wrapper: KerasOptimizer, store: Any) -> None:
    if not (archive := _hand_over(wrapper)):
        stock(wrapper, store)
        return
    names, own = set(store.keys()), keras_hooks.own_variables(wrapper)
    if "about" in names:
        archive.warn_of_skip(wrapper.name, "it was saved without this wrapper")
    elif names.issuperset(map(str, range(len(own)))):  # Format 1, with the wrapper's own first.
        values = [np.asarray(store[str(place)]) for place in range(len(own))]
        pairs = list(zip(own, values, strict=True))
        if all(x.ndim == 0 and x.dtype.kind == np.dtype(dtype_of(v)).kind for v, x in pairs):
            for variable, value in pairs:
                variable.assign(value)


for _wrapper in (keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer):
    keras_hooks.extend(_wrapper, "save_own_variables")(_save)
    keras_hooks.extend(_wrapper, "load_own_variables")(_load)
