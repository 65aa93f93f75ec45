"""The saved form of an optimizer's state: named arrays, one per weight and slot, never packed."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_demon.backends.base import Shape
from keras_demon.saving import arguments
from keras_demon.tensors import Variable
from keras_demon.update.state import path_of

FORMAT = 1  # Names have no dots, which tf.train.Checkpoint writes and reads in different ways.


class Entry(NamedTuple):
    """A variable, and the names and shapes of the arrays that lie end to end in it."""

    variable: Variable
    names: list[str]
    shapes: list[Shape]


def _whole(name: str, variable: Variable) -> Entry:
    return Entry(variable, [name], [tuple(variable.shape)])


def _run_entries(optimizer: Any) -> list[Entry]:
    clock = optimizer.clock
    named = {"calls": clock.calls, "horizon_start": clock.start, "horizon": clock.horizon}
    named["plateaus"] = optimizer.plateaus
    for name, setting in optimizer.settings.items():
        if setting.variable is not None:
            named[f"hyperparameter-{name}"] = setting.variable
    return [_whole(name, variable) for name, variable in named.items()]


def _slot_entries(optimizer: Any) -> list[Entry]:
    state = optimizer.state
    entries = [_whole(f"statistic-{name}", v) for name, v in state.statistics.items()]
    for index, average in enumerate(state.averages):
        if average is not None:
            entries.append(_whole(f"weight-{index}-moving_average", average))
    for block in state.blocks:
        for name, variable in (block.slots | {"accumulator": block.accumulator}).items():
            if variable is not None:
                names = [f"weight-{index}-{name}" for index in block.indices]
                entries.append(Entry(variable, names, block.shapes))
    return entries


PARTS: dict[str, Callable[[Any], list[Entry]]] = {"run": _run_entries, "slots": _slot_entries}


def _split(entry: Entry, value: np.ndarray) -> dict[str, np.ndarray]:
    ends = list(accumulate(map(math.prod, entry.shapes)))
    parts = zip(entry.names, np.split(np.ravel(value), ends[:-1]), entry.shapes, strict=True)
    return {name: part.reshape(shape) for name, part, shape in parts}


def read(entries: list[Entry]) -> dict[str, np.ndarray]:
    return {n: x for entry in entries for n, x in _split(entry, entry.variable.numpy()).items()}


def write(entries: list[Entry], arrays: Mapping[str, Any]) -> None:
    """Assign the arrays that are there; the others keep their values."""
    for entry in entries:
        held = {} if all(name in arrays for name in entry.names) else read([entry])
        parts = [np.asarray(arrays[n]) if n in arrays else held[n] for n in entry.names]
        for name, part, shape in zip(entry.names, parts, entry.shapes, strict=True):
            if part.shape != shape:
                raise ValueError(f"The saved {name} has shape {part.shape}, but must have {shape}.")
        flat = np.concatenate([part.ravel() for part in parts])
        entry.variable.assign(flat.reshape(tuple(entry.variable.shape)))


def _all_entries(optimizer: Any, hyperparameters: bool = True) -> list[Entry]:
    if not optimizer.built:
        raise ValueError(f"Optimizer {optimizer.name!r} is not built, so it has no state yet.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        own = [
            _whole(f"loss_scale-{v.name}", v)
            for v in (optimizer.step_counter, optimizer.dynamic_scale)
        ]
        return own + _all_entries(optimizer.inner_optimizer, hyperparameters)
    if hasattr(optimizer, "clock"):
        return _run_entries(optimizer)[: None if hyperparameters else 1] + _slot_entries(optimizer)
    return [
        _whole(f"variable-{place}", variable)
        for place, variable in enumerate(optimizer.variables)
        if hyperparameters or variable.name != "learning_rate"
    ]


def read_state(optimizer: Any, *, hyperparameters: bool = True) -> dict[str, np.ndarray]:
    """A copy of a built optimizer's state, by name."""
    arrays = read(_all_entries(optimizer, hyperparameters))
    # NumPy's files have no bfloat16, and float32 holds it exactly.
    return {n: np.array(x, "float32" if x.dtype.kind == "V" else None) for n, x in arrays.items()}


def write_state(
    optimizer: Any, arrays: Mapping[str, np.ndarray], *, hyperparameters: bool = True
) -> None:
    """Give a built optimizer the state that `read_state` returned."""
    entries = _all_entries(optimizer, hyperparameters)
    shapes = {n: s for entry in entries for n, s in zip(entry.names, entry.shapes, strict=True)}
    given = {name: np.shape(array) for name, array in arrays.items()}
    for name in shapes | given:
        if shapes.get(name) != given.get(name):
            raise ValueError(
                f"The state does not fit optimizer {optimizer.name!r}: {name} has shape "
                f"{given.get(name)} in it, and {shapes.get(name)} here."
            )
    write(entries, arrays)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "clock"):
        inner.clock.notice_horizon()


def name_positional_state(optimizer: Any, values: list[np.ndarray]) -> dict[str, np.ndarray]:
    """From the values of `optimizer.variables` in keras-demon 0.1 to `read_state`'s names."""
    if [tuple(v.shape) for v in optimizer.variables] != [np.shape(value) for value in values]:
        raise ValueError(f"The {len(values)} values do not fit optimizer {optimizer.name!r}.")
    by_id = dict(zip(map(id, optimizer.variables), values, strict=True))
    return {
        name: part
        for entry in _all_entries(optimizer)
        for name, part in _split(entry, by_id[id(entry.variable)]).items()
    }


def save(optimizer: Any, store: Any) -> None:
    about = {
        "format": FORMAT,
        "constructed": arguments.identity(optimizer, as_constructed=True),
        "current": arguments.identity(optimizer, as_constructed=False),
        "weights": _weight_labels(optimizer) if optimizer.built else [],
    }
    store["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    entries = _run_entries(optimizer) + (_slot_entries(optimizer) if optimizer.built else [])
    for name, array in read(entries).items():
        store[name] = array


def load(optimizer: Any, store: Any, is_reloaded: bool) -> Callable[[], None] | None:
    """Load the state if it is this run's. Returns the part that needs `optimizer` to be built."""
    names = list(store.keys())
    if not names:
        return None
    about = json.loads(np.asarray(store["about"]).tobytes()) if "about" in names else {}
    if reason := _reason_to_skip(optimizer, about, is_reloaded):
        warnings.warn(
            f"Optimizer {optimizer.name!r} keeps its own settings and state, and skips the saved "
            f"optimizer's: {reason}.",
            stacklevel=2,
        )
        _undo_wrappers_load(optimizer)
        return None
    arrays = {name: np.asarray(store[name]) for name in names}
    write(_run_entries(optimizer), arrays)
    optimizer.clock.notice_horizon()
    arguments.continue_run(optimizer, about["constructed"])
    return lambda: write(_slot_entries(optimizer), _renumber(arrays, about["weights"], optimizer))


def _reason_to_skip(optimizer: Any, about: dict[str, Any], is_reloaded: bool) -> str | None:
    """Keras loads in one way both to resume a run and to start from pretrained weights.

    It is a resume if the optimizer was constructed with the same arguments, and either is built
    or comes from `load_model`.
    """
    if not about:
        return "it is not a keras-demon optimizer's"
    if about["format"] > FORMAT:
        raise ValueError(
            f"The optimizer's state has format {about['format']}, and this keras-demon reads up "
            f"to {FORMAT}. Upgrade keras-demon."
        )
    own = arguments.identity(optimizer, as_constructed=True)
    differences = [_differences(own, about[kind]) for kind in ("constructed", "current")]
    if all(differences):
        return f"it is from another run, with {differences[0]}"
    if not (optimizer.built or is_reloaded):
        return (
            "this one is not built. To resume a run, call "
            "`optimizer.build(model.trainable_variables)` before `load_weights`"
        )
    return None


def _undo_wrappers_load(optimizer: Any) -> None:
    """Keras's wrappers, such as LossScaleOptimizer, load the inner variables without asking."""
    clock = optimizer.clock
    if clock.is_fresh and int(clock.calls.numpy()):
        optimizer.reset()
        clock.horizon.assign(clock.given_horizon or 0)
        for name, setting in optimizer.settings.items():
            setattr(optimizer, name, setting.source)


def slots_of(optimizer: Any, index: int) -> dict[str, np.ndarray]:
    prefix = f"weight-{index}-"
    entries = [x for x in _slot_entries(optimizer) if any(n.startswith(prefix) for n in x.names)]
    return {n.removeprefix(prefix): x for n, x in read(entries).items() if n.startswith(prefix)}


def _differences(own: dict[str, str], saved: dict[str, str]) -> str:
    # An optimizer with no horizon of its own takes the saved one.
    names = [name for name in own | saved if name != "total_steps" or own[name] != "None"]
    return ", ".join(
        f"{name}={saved.get(name)} (here {own.get(name)})"
        for name in names
        if own.get(name) != saved.get(name)
    )


def _weight_labels(optimizer: Any) -> list[list[Any]]:
    # The model's own name is in a path or not, depending on how the model was built.
    state = optimizer.state
    paths = ["/".join(path_of(weight).split("/")[-2:]) for weight in state.weights]
    return [[path, list(shape)] for path, shape in zip(paths, state.shapes, strict=True)]


def _renumber(arrays: dict[str, Any], saved: list[list[Any]], optimizer: Any) -> dict[str, Any]:
    """Match slots to weights by name if layers were frozen or thawed since the save."""
    own = _weight_labels(optimizer)
    # Automatic names such as dense_1 differ between processes, so position counts first.
    if [shape for _, shape in saved] == [shape for _, shape in own]:
        return arrays
    places = defaultdict(list)
    for index, label in enumerate(own):
        places[str(label)].append(index)
    moves = {str(i): places[str(x)].pop(0) for i, x in enumerate(saved) if places[str(x)]}
    if saved and len(moves) < len(own):
        warnings.warn(
            f"The saved state of optimizer {optimizer.name!r} has slots for {len(moves)} of its "
            f"{len(own)} weights. The others' slots were left as they were.",
            stacklevel=2,
        )
    renumbered = {}
    for name, array in arrays.items():
        match name.split("-", 2):
            case ["weight", old, slot]:
                if old in moves:
                    renumbered[f"weight-{moves[old]}-{slot}"] = array
            case _:
                renumbered[name] = array
    return renumbered
