"""The metrics that several problems share."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from model_zoo.splits import Split, batches
from model_zoo.state import Rehearsal

# Fixed, so that a metric that draws noise does not depend on the training batch size.
BATCH_SIZE = 100


def outputs(model: keras.Model, x: Any, y: Any) -> Any:
    return model(x, training=False)


def per_example(
    model: keras.Model,
    split: Split,
    function: Callable[[keras.Model, Any, Any], Any] = outputs,
    batch_size: int = BATCH_SIZE,
) -> np.ndarray:
    """`function(model, x, y)` over a split, in order, without changing the model."""
    run = Rehearsal(model, function)
    # Read at the end, so that the host never waits for the device between batches.
    results = [run.start(x, y) for x, y in batches(split, batch_size)]
    return np.concatenate(list(map(keras.ops.convert_to_numpy, results)))


def mean_output(model: keras.Model, split: Split, batch_size: int = BATCH_SIZE) -> float:
    """The mean loss of a model that outputs its own loss."""
    return float(per_example(model, split, batch_size=batch_size).mean(dtype=np.float64))


def error_percent(
    model: keras.Model, split: Split, function: Callable[[keras.Model, Any, Any], Any] = outputs
) -> float:
    """The share of examples whose top-scoring class is wrong; NaN if the model has diverged."""
    scores = per_example(model, split, function)
    if not np.isfinite(scores).all():
        return float("nan")
    return 100 * float(np.mean(scores.argmax(-1) != np.ravel(split[1])))
