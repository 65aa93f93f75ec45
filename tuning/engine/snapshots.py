"""Copies of a run's state, in memory and as checkpoints."""

import copy
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_demon import saving
from tuning import results, storage
from tuning.engine.history import Progress
from tuning.errors import UsageError
from tuning.loop.digests import as_array
from tuning.loop.programs import held_optimizers

Arrays = dict[str, np.ndarray]


def to_array(value: Any) -> np.ndarray:
    """A copy. NumPy's files have no bfloat16, and float32 holds it exactly."""
    array = np.array(as_array(value))
    return array.astype("float32") if array.dtype.kind == "V" else array


def write_arrays(path: Path, arrays: Mapping[str, Any], about: dict[str, Any]) -> None:
    with storage.replacing(path) as partial:
        np.savez(partial, **arrays, about=json.dumps({"format": results.FORMAT, **about}))


def read_arrays(path: Path, remedy: str) -> tuple[Arrays, dict[str, Any]]:
    """Format 1 has its arrays by position, as `arr_0` and so on, and a `history` for `about`."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        is_old = "history" in arrays
        about = {"format": 1} | json.loads(str(arrays.pop("history" if is_old else "about")))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged. {remedy}") from error
    results.check_format(path, about["format"])
    return arrays, about


def with_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}{name}": array for name, array in arrays.items()}


def without_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Snapshot:
    """A run's state, and the progress that led to it.

    A prefix's has no hyperparameters, and has the metrics, since it may end within an epoch.
    """

    arrays: Arrays
    progress: Progress
    is_prefix: bool = False
    callbacks: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def take(cls, model: keras.Model, progress: Progress, is_prefix: bool = False) -> "Snapshot":
        arrays = {name: to_array(v) for name, v in _variables(model, is_prefix).items()}
        for place, optimizer in enumerate(held_optimizers(model)):
            state = saving.read_state(optimizer, hyperparameters=not is_prefix)
            arrays |= with_prefix(f"optimizer-{place}-", state)
        return cls(arrays, copy.deepcopy(progress), is_prefix)

    def restore(self, model: keras.Model) -> Progress:
        """Raises ValueError if it is not of such a model."""
        variables = _variables(model, self.is_prefix)
        for name, variable in variables.items():
            if name not in self.arrays or self.arrays[name].shape != tuple(variable.shape):
                raise ValueError(f"It has no {variable.path} of shape {tuple(variable.shape)}.")
        for place, optimizer in enumerate(held_optimizers(model)):
            state = without_prefix(f"optimizer-{place}-", self.arrays)
            saving.write_state(optimizer, state, hyperparameters=not self.is_prefix)
        for name, variable in variables.items():
            # Some backends would adopt the array, and change it.
            variable.assign(self.arrays[name].copy())
        return copy.deepcopy(self.progress)

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def save(self, path: Path) -> None:
        about = {"progress": vars(self.progress), "callbacks": self.callbacks}
        write_arrays(path, self.arrays, about)

    @classmethod
    def load(cls, path: Path, model: keras.Model) -> "Snapshot":
        arrays, about = read_arrays(path, "Delete it to train that run anew.")
        if about.pop("format") > 1:
            return cls(arrays, Progress(**about["progress"]), callbacks=about["callbacks"])
        values, count = [arrays[f"arr_{i}"] for i in range(len(arrays))], len(model.variables)
        state = saving.name_positional_state(model.optimizer, values[count:])
        named = dict(zip(_variables(model, False), values, strict=False))
        progress = Progress(**about, epochs=len(about["curves"].get("loss", ())))
        return cls(named | with_prefix("optimizer-0-", state), progress)


def _variables(model: keras.Model, with_metrics: bool) -> dict[str, keras.Variable]:
    """By place: automatic names such as dense_1 differ between processes."""
    metrics = model.metrics_variables if with_metrics else []
    named = {f"variable-{place}": variable for place, variable in enumerate(model.variables)}
    return named | {f"metric-{place}": variable for place, variable in enumerate(metrics)}
