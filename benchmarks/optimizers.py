"""Every optimizer's cost per byte that it must move, relative to DemonAdam's.

python -m benchmarks.optimizers        # on the backend in KERAS_BACKEND
"""

import math

import keras

import keras_demon
from benchmarks.shapes import SHAPES
from benchmarks.timing import print_table, race
from benchmarks.update import HORIZON, keras_step

MODE = {"tensorflow": "graph", "jax": "xla", "torch": "eager"}[keras.config.backend()]


def main() -> None:
    shapes = SHAPES["lstm"]
    optimizers = {name: keras_demon.get(name, total_steps=HORIZON) for name in keras_demon.names()}
    timings = race({name: keras_step(x, shapes, MODE) for name, x in optimizers.items()})
    # The gradient is read; the weight and each slot are read and written.
    passes = {name: 3 + 2 * len(x.slots()) for name, x in optimizers.items()}
    cost = {name: timings[name].later / passes[name] for name in optimizers}
    gigabytes = 4e-9 * sum(map(math.prod, shapes))
    rows = [
        [name, passes[name], 1e3 * timings[name].later, gigabytes / x, x / cost["demon-adam"]]
        for name, x in cost.items()
    ]
    header = ["optimizer", "passes", "ms", "GB/s", "cost per byte"]
    print_table(f"One update of the LSTM's weights on {keras.config.backend()}", header, rows)


if __name__ == "__main__":
    main()
