"""Reducing and applying gradients under MirroredStrategy, beside stock Adam.

python -m benchmarks.distribute        # on all GPUs, or else on two logical CPU devices
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.shapes import SHAPES, Shape, random_variables
from benchmarks.timing import print_table, race
from benchmarks.update import PAIRS


def reduce_and_update(
    strategy: Any, make: Callable[[], Any], shapes: list[Shape]
) -> Callable[[], Any]:
    with strategy.scope():
        optimizer, weights, sources = make(), random_variables(shapes), random_variables(shapes, 1)

    def on_replica() -> None:
        optimizer.apply([source.value.read_value() for source in sources], weights)

    step = tf.function(lambda: strategy.run(on_replica))
    return lambda: (step(), tf.test.experimental.sync_devices())


def main() -> None:
    (cpu,), two = (
        tf.config.list_physical_devices("CPU"),
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )
    tf.config.set_logical_device_configuration(cpu, two)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    strategy, rows = tf.distribute.MirroredStrategy(devices), []
    for name in ("lstm", "resnet56"):
        steps = [reduce_and_update(strategy, make, SHAPES[name]) for make in PAIRS["Adam"]]
        stock, ours = race(dict(zip(("stock", "ours"), steps, strict=True))).values()
        rows.append(
            [
                name,
                1e3 * stock.later,
                1e3 * ours.later,
                stock.later / ours.later,
                stock.first,
                ours.first,
            ]
        )
    header = ["shapes", "Adam ms", "DemonAdam ms", "speed-up", "Adam first s", "DemonAdam first s"]
    print_table(f"Reduce and update on {len(devices)} x {devices[0].device_type}", header, rows)


if __name__ == "__main__":
    main()
