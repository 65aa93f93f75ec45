"""The one training loop, behind `train`, `tune` and `Tuner`.

    loop = Loop(model, (x, y), batch_size=100)
    for history in loop.train(epochs=5, seed=0):
        print(history.step)

The examples stay on the device, and a model's own `train_step` is compiled once and then serves
any number of runs: between them, only variables change.
"""

from tuning.engine.snapshots import Snapshot
from tuning.loop.epochs import History, Loop, to_device

__all__ = ["History", "Loop", "Snapshot", "to_device"]
