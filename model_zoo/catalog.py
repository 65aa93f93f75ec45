"""The twelve problems. Functions are named by string so that listing them imports no Keras."""

from __future__ import annotations

import difflib
import importlib
import os
from typing import TYPE_CHECKING, Any

from model_zoo.data import images
from model_zoo.problem import Problem

if TYPE_CHECKING:
    import keras

_PROBLEMS = (
    Problem(
        name="mnist-vae",
        parameters=1_133_844,
        batch_size=100,
        epochs=(50, 100, 200),
        metric="loss",
        data=images.MNIST.splits,
        model="model_zoo.models.vae:build",
        loss="model_zoo.losses:own_loss",
        score="model_zoo.scoring:mean_output",
        jit_on_cpu=True,
    ),
)


def names() -> list[str]:
    """The names that `get` takes."""
    return [problem.name for problem in _PROBLEMS]


def get(name: str) -> Problem:
    """The problem of that name, in any letter case."""
    wanted = str(name).strip().lower().replace("_", "-")
    if wanted in names():
        return _PROBLEMS[names().index(wanted)]
    close = difflib.get_close_matches(wanted, names(), n=1, cutoff=0.4)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown problem {name!r}.{hint} The problems are: {', '.join(names())}.")


def load_model(path: str | os.PathLike[str], **arguments: Any) -> keras.Model:
    """`keras.saving.load_model`, after registering the zoo's layers and losses."""
    import keras

    for problem in _PROBLEMS:
        for reference in (problem.model, problem.loss):
            importlib.import_module(str(reference).partition(":")[0])
    return keras.saving.load_model(path, **arguments)
