"""Steps on torch, which runs them eagerly."""

from operator import itemgetter
from typing import Any

import keras
import numpy as np
import torch

from tuning.loop.epochs import Steps


def steps(model: keras.Model, data: Any, batch_size: int, training: bool) -> Steps:
    step = model.train_step if training else model.test_step

    def run(batches: np.ndarray, serial: int) -> None:
        model.train(training)
        with torch.set_grad_enabled(training):
            for offset, indices in enumerate(keras.ops.convert_to_tensor(batches, "int64")):
                # Here an unseeded Dropout draws from torch's own stream, which no variable holds.
                torch.manual_seed(int(np.random.SeedSequence(serial + offset).generate_state(1)[0]))
                step(keras.tree.map_structure(itemgetter(indices), data))
        model.eval()

    return run
