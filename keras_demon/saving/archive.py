"""The stored form of one optimizer's state, and the judgement of whether a file is its run's."""

import dataclasses
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_demon.hyperparameters.clock import Clock, Epoch
from keras_demon.hyperparameters.multipliers import Multipliers
from keras_demon.hyperparameters.sources import describe
from keras_demon.hyperparameters.values import Hyperparameters
from keras_demon.saving.entries import Entry, read, whole, write
from keras_demon.tensors import Variable, path_of
from keras_demon.update.evaluation import Evaluation
from keras_demon.update.state import State

# 2 added `epoch` and the wrappers' state. A file that lacks them is read as it is.
FORMAT = 2


class _EpochRecord:
    """The clock's record of the last epoch, with as much of a variable's face as saving needs."""

    shape, dtype = (len(dataclasses.fields(Epoch)),), "int32"

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def numpy(self) -> np.ndarray:
        return np.array(dataclasses.astuple(self._clock.epoch), self.dtype)

    def assign(self, value: np.ndarray) -> None:
        number, done, length, steps, has_ended = value.tolist()
        self._clock.epoch = Epoch(number, done, length, steps, bool(has_ended))


# What a state of format 1 has in place of the entries that it lacks.
BEFORE_FORMAT_2 = {"epoch": np.zeros(_EpochRecord.shape, _EpochRecord.dtype)}


class Archive:
    """Names what an optimizer holds, and saves and loads it.

    Args:
        describe_rule: Gives the class's name and the rule's options, as texts.
    """

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        multipliers: Multipliers,
        plateaus: Variable,
        describe_rule: Callable[[], dict[str, str]],
    ) -> None:
        self.hyperparameters, self.clock = hyperparameters, hyperparameters.clock
        self._multipliers, self._plateaus = multipliers, plateaus
        self._describe_rule = describe_rule
        self.is_reloaded = False  # The optimizer was made from a config, as by `load_model`.
        self.state: State | None = None
        self.wrappers: dict[type, Callable[[], list[Entry]]] = {}  # Theirs go in our files too.
        self._evaluation: Evaluation | None = None
        self._waiting: tuple[dict[str, np.ndarray], list[list[Any]]] | None = None

    def attach(self, state: State, evaluation: Evaluation | None) -> None:
        """Call once the optimizer is built. Slots that were loaded earlier arrive now."""
        self.state, self._evaluation = state, evaluation
        self._deliver_slots()

    def drop_waiting_slots(self) -> None:
        self._waiting = None

    # Names.

    def run_entries(self) -> list[Entry]:
        """What there is before the optimizer is built."""
        clock = self.clock
        named = {"calls": clock.calls, "horizon_start": clock.start, "horizon": clock.horizon}
        named["plateaus"] = self._plateaus
        for name, binding in self.hyperparameters.items():
            if binding.variable is not None:
                named[f"hyperparameter-{name}"] = binding.variable
        return [whole(name, variable) for name, variable in named.items()]

    def epoch_entries(self) -> list[Entry]:
        """Apart from the run's, since tf.train.Checkpoint can do without a part but not a name."""
        return [whole("epoch", _EpochRecord(self.clock))]

    def slot_entries(self, multipliers: bool = True) -> list[Entry]:
        """What building adds."""
        if (state := self.state) is None:
            return []
        entries = [whole(f"statistic-{name}", v) for name, v in state.statistics.items()]
        for index, average in enumerate(state.averages):
            if average is not None:
                entries.append(whole(weight_name(index, "moving_average"), average))
        for block in state.blocks:
            for name, variable in (block.slots | {"accumulator": block.accumulator}).items():
                if variable is not None:
                    shapes = block.shapes if block.is_packed else [tuple(variable.shape)]
                    entries.append(
                        Entry(variable, [weight_name(i, name) for i in block.indices], shapes)
                    )
        if evaluation := self._evaluation:
            entries += [whole(f"training-{i}-weight", v) for i, v in evaluation.training.items()]
            entries.append(
                _one_each(evaluation.checksums, "training-{}-checksum", evaluation.training)
            )
            entries.append(whole("swapped_at", evaluation.swapped_at))
        if multipliers and self._multipliers.variable is not None:
            everyone = range(len(state.weights))
            entries.append(_one_each(self._multipliers.variable, "rate-{}-multiplier", everyone))
        return entries

    def entries(self, hyperparameters: bool = True) -> list[Entry]:
        if not hyperparameters:
            return [whole("calls", self.clock.calls), *self.slot_entries(multipliers=False)]
        return self.run_entries() + self.epoch_entries() + self.slot_entries()

    def write(self, entries: list[Entry], arrays: Mapping[str, Any]) -> None:
        write(entries, arrays)
        self.clock.notice_horizon()

    def slots_of(self, index: int) -> dict[str, np.ndarray]:
        prefix = weight_name(index, "")
        entries = [x for x in self.slot_entries() if any(n.startswith(prefix) for n in x.names)]
        return {n.removeprefix(prefix): x for n, x in read(entries).items() if n.startswith(prefix)}

    # Which run it is.

    def identity(self, as_constructed: bool) -> dict[str, str]:
        """What tells this run's saved state from another run's."""
        texts = dict(self.hyperparameters.constructed)
        if not as_constructed:
            texts = {"total_steps": repr(self.clock.given_horizon)}
            texts |= {n: describe(x.current_source()) for n, x in self.hyperparameters.items()}
            if self._multipliers.are_on:
                texts["rate_multipliers"] = self._multipliers.describe()
        return texts | self._describe_rule()

    def continue_run(self, identity: dict[str, str]) -> None:
        """From now on, count as the run that was constructed with `identity`."""
        constructed = self.hyperparameters.constructed
        constructed |= {name: text for name, text in identity.items() if name in constructed}

    # Keras's files.

    def save(self, store: Any) -> None:
        about = {
            "format": FORMAT,
            "constructed": self.identity(as_constructed=True),
            "current": self.identity(as_constructed=False),
            "weights": self._weight_labels(),
        }
        store["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        for name, array in read(self.entries() + self._wrappers_entries()).items():
            store[name] = array

    def load(self, store: Any, owner: str) -> None:
        """Load the state if it is this run's."""
        names = list(store.keys())
        if not names:
            return
        about = json.loads(np.asarray(store["about"]).tobytes()) if "about" in names else {}
        if reason := self._reason_to_skip(about):
            self.warn_of_skip(owner, reason)
            return
        arrays = BEFORE_FORMAT_2 | {name: np.asarray(store[name]) for name in names}
        self.write(self.run_entries() + self.epoch_entries(), arrays)
        self.continue_run(about["constructed"])
        self._waiting = arrays, about["weights"]
        self._deliver_slots()

    @staticmethod
    def warn_of_skip(owner: str, reason: str) -> None:
        warnings.warn(
            f"Optimizer {owner!r} keeps its own settings and state, and skips the saved "
            f"optimizer's: {reason}.",
            stacklevel=2,
        )

    def _wrappers_entries(self) -> list[Entry]:
        return [entry for entries in self.wrappers.values() for entry in entries()]

    def _deliver_slots(self) -> None:
        if self.state and self._waiting:
            (arrays, labels), self._waiting = self._waiting, None
            entries = self.slot_entries() + self._wrappers_entries()
            write(entries, _renumber(arrays, labels, self._weight_labels()))

    def _reason_to_skip(self, about: dict[str, Any]) -> str | None:
        """Keras loads in one way both to resume a run and to start from pretrained weights.

        It is a resume if the optimizer was constructed with the same arguments, and either is
        built or comes from `load_model`.
        """
        if not about:
            return "it is not a keras-demon optimizer's"
        if about["format"] > FORMAT:
            raise ValueError(
                f"The optimizer's state has format {about['format']}, and this keras-demon reads "
                f"up to {FORMAT}. Upgrade keras-demon."
            )
        own = self.identity(as_constructed=True)
        differences = [_differences(own, about[kind]) for kind in ("constructed", "current")]
        if all(differences):
            return f"it is from another run, with {differences[0]}"
        if not (self.state or self.is_reloaded):
            return (
                "this one is not built. To resume a run, call "
                "`optimizer.build(model.trainable_variables)` before `load_weights`"
            )
        return None

    def _weight_labels(self) -> list[list[Any]]:
        # The model's own name is in a path or not, depending on how the model was built.
        weights = self.state.weights if self.state else []
        return [["/".join(path_of(w).split("/")[-2:]), list(w.shape)] for w in weights]


def weight_name(index: int, slot: str) -> str:
    return f"weight-{index}-{slot}"


def _one_each(vector: Variable, name: str, indices: Any) -> Entry:
    return Entry(vector, list(map(name.format, indices)), [()] * len(indices))


def _differences(own: dict[str, str], saved: dict[str, str]) -> str:
    # An optimizer with no horizon of its own takes the saved one.
    names = [name for name in own | saved if name != "total_steps" or own[name] != "None"]
    return ", ".join(
        f"{name}={saved.get(name)} (here {own.get(name)})"
        for name in names
        if own.get(name) != saved.get(name)
    )


def _renumber(
    arrays: dict[str, Any], saved: list[list[Any]], own: list[list[Any]]
) -> dict[str, Any]:
    """Match slots to weights by name if layers were frozen or thawed since the save."""
    # Automatic names such as dense_1 differ between processes, so position counts first.
    if [shape for _, shape in saved] == [shape for _, shape in own]:
        return arrays
    places = defaultdict(list)
    for index, label in enumerate(own):
        places[str(label)].append(index)
    moves = {str(i): places[str(x)].pop(0) for i, x in enumerate(saved) if places[str(x)]}
    if saved and len(moves) < len(own):
        warnings.warn(
            f"The optimizer's saved state has slots for {len(moves)} of its {len(own)} weights. "
            "The others' slots were left as they were.",
            stacklevel=2,
        )
    renumbered = {}
    for name, array in arrays.items():
        match name.split("-", 2):
            case [("weight" | "training" | "rate") as group, old, part]:
                if old in moves:
                    renumbered[f"{group}-{moves[old]}-{part}"] = array
            case _:
                renumbered[name] = array
    return renumbered
