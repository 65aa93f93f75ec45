"""Searches on keras-tuner, comparisons of optimizers, and the folders that hold their results.

    result = tuning.compare(make_model, x, y, epochs=10, validation_split=0.2)

    def build(hp):
        model = ...
        model.compile(optimizer=tuning.demon_space(hp), loss=...)
        return model

    tuner = tuning.Tuner(build, objective="val_loss", directory="runs")
    tuner.search(x, y, epochs=10, validation_split=0.1)

Keras and keras-tuner are imported on first use, so that the command line starts at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuning.comparison import Comparison, compare
    from tuning.oracles.space import demon_space
    from tuning.tuner import Tuner

__all__ = ["Comparison", "Tuner", "compare", "demon_space"]

_HOMES = {
    "Comparison": "tuning.comparison",
    "Tuner": "tuning.tuner",
    "compare": "tuning.comparison",
    "demon_space": "tuning.oracles.space",
}


def __getattr__(name: str) -> Any:
    if name == "results":
        return importlib.import_module("tuning.results")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuning' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
