"""Cross-validation: the arguments of `fit` for each fold."""

from typing import Any

import keras
import numpy as np
from sklearn import model_selection

from tuning.errors import UsageError
from tuning.loop import feeds, keras_internals
from tuning.loop.digests import as_array

_DATA = ("x", "y", "sample_weight")


class Folds:
    """`folds` is a count, a scikit-learn splitter, or pairs of training and validation rows.

    A count shuffles the examples, and keeps each class's share where `y` holds classes. The rows
    are chosen once, so that every trial meets the same ones.
    """

    def __init__(self, folds: Any, seed: int) -> None:
        if isinstance(folds, int) and folds < 2:
            raise UsageError(f"folds must be at least 2; got {folds}.")
        is_splitter = isinstance(folds, int) or hasattr(folds, "split")
        self._folds, self._seed = folds if is_splitter else list(folds), seed
        self._rows: dict[int, list[Any]] = {}

    def __repr__(self) -> str:
        return repr(self._folds if isinstance(self._folds, int) else type(self._folds).__name__)

    def count(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        return len(self._split(positional, keywords))

    def arguments(
        self, fold: int, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        training, held_out = self._split(positional, keywords)[fold]
        data = _data(positional, keywords)
        taken = {name: keras_internals.take_rows(each, training) for name, each in data.items()}
        validation = tuple(keras_internals.take_rows(each, held_out) for each in data.values())
        first = tuple(taken.pop(name) for name in _DATA[: len(positional[:2])])
        return first + positional[2:], keywords | taken | {"validation_data": validation}

    def _split(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        data = _data(positional, keywords)
        if keywords.get("validation_split") or keywords.get("validation_data") is not None:
            raise UsageError("With folds, pass neither validation_data nor validation_split.")
        if "x" not in data or not keras_internals.are_arrays(data):
            raise UsageError("folds needs arrays or data frames, since it chooses rows.")
        size = feeds.count_examples(data)
        if size not in self._rows:
            self._rows[size] = self._choose(size, data.get("y"))
        return self._rows[size]

    def _choose(self, size: int, y: Any) -> list[Any]:
        splitter, classes = self._folds, _classes(y)
        if isinstance(splitter, list):
            return [tuple(map(np.asarray, pair)) for pair in splitter]
        if isinstance(splitter, int):
            even = (
                classes is not None and np.unique(classes, return_counts=True)[1].min() >= splitter
            )
            kind = model_selection.StratifiedKFold if even else model_selection.KFold
            splitter = kind(splitter, shuffle=True, random_state=self._seed)
        try:
            return list(splitter.split(np.zeros(size), classes))
        except ValueError as error:
            raise UsageError(f"folds: {error}") from None


def _data(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(_DATA[:2], positional, strict=False)) | keywords
    return {name: given[name] for name in _DATA if given.get(name) is not None}


def _classes(y: Any) -> np.ndarray | None:
    """From labels, or from one-hot rows."""
    if y is None or keras.tree.is_nested(y):
        return None
    y = as_array(y)
    if y.dtype.kind not in "biuf" or (y != np.round(y.astype("float64"))).any():
        return None
    if y.size == len(y):
        return y.ravel().astype("int64")
    return y.argmax(axis=1) if y.ndim == 2 and (y.sum(axis=1) == 1).all() else None
