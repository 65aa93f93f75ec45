"""The global random streams of Python, NumPy, Keras and the backends."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from tuning.loop import keras_internals


def set_seed(seed: int) -> None:
    """As `keras.utils.set_random_seed`, but TensorFlow keeps its compiled programs."""
    keras_internals.seed_keras(seed)
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if "tensorflow" in sys.modules:
        from tuning.loop import tensorflow_internals

        tensorflow_internals.set_seed(seed)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For looking at a model or its data, which must not change what training then draws."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng() if torch else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
