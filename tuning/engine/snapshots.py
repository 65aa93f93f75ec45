"""Copies of a run's state, in memory and on disk."""

import copy
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from tuning import storage
from tuning.errors import UsageError
from tuning.loop.epochs import History


@dataclass(frozen=True)
class Snapshot:
    """The values of some variables, and the history that led to them."""

    values: list[np.ndarray]
    history: History

    @classmethod
    def take(
        cls, variables: Sequence[keras.Variable], history: History | None = None
    ) -> "Snapshot":
        values = [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
        return cls(values, copy.deepcopy(history or History()))

    def restore(self, variables: Sequence[keras.Variable]) -> History:
        for variable, value in zip(variables, self.values, strict=True):
            variable.assign(value.copy())  # Some backends would adopt the array, and change it.
        return copy.deepcopy(self.history)

    def fits(self, variables: Sequence[keras.Variable]) -> bool:
        return [tuple(v.shape) for v in variables] == [value.shape for value in self.values]

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def save(self, path: Path) -> None:
        # NumPy files have no bfloat16, and float32 holds it exactly.
        values = [v.astype("float32") if v.dtype.kind == "V" else v for v in self.values]
        with storage.replacing(path) as partial:
            np.savez(partial, *values, history=json.dumps(vars(self.history)))

    @classmethod
    def load(cls, path: Path) -> "Snapshot":
        try:
            with np.load(path, allow_pickle=False) as file:
                values = [file[f"arr_{index}"] for index in range(len(file.files) - 1)]
                return cls(values, History(**json.loads(str(file["history"]))))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is damaged. Delete it to train that run anew.") from error
