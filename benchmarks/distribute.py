"""Reducing and applying gradients under MirroredStrategy: on all GPUs, or two logical CPUs."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import Ratio, race
from benchmarks.update import PAIRS, gradient_reader, random_variables, wait_for_tensorflow


def reduce_and_update(
    strategy: Any, make: Callable[[], Any], shapes: list[Shape]
) -> Callable[[], Any]:
    with strategy.scope():
        optimizer, weights, read = make(), random_variables(shapes), gradient_reader(shapes)

    def on_replica() -> None:
        optimizer.apply(read(), weights)

    step = tf.function(lambda: strategy.run(on_replica))
    wait = wait_for_tensorflow()
    return lambda: (step(), wait())


def compare() -> Iterator[Ratio]:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    strategy = tf.distribute.MirroredStrategy(devices)
    for name in ("lstm", "resnet56", "embedding"):
        for rule, makers in PAIRS.items():
            steps = [reduce_and_update(strategy, make, SHAPES[name]) for make in makers]
            stock, ours = race(dict(zip(("stock", "ours"), steps, strict=True))).values()
            yield Ratio(
                "The update", f"{name}, {rule}", "MirroredStrategy", stock.later, ours.later
            )
