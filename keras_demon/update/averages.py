"""Keras's moving average of the weights, taken once an update."""

from keras import ops

from keras_demon.backends.base import Device, Scalars, both, select
from keras_demon.tensors import working_dtype
from keras_demon.update.blocks import Block
from keras_demon.update.plan import GO, Plan


def averaging_values(plan: Plan, device: Device, given: Scalars) -> Scalars:
    clock = plan.hyperparameters.clock
    counts, numbers = plan.hyperparameters.inputs(device.read, "ema_momentum")
    values = plan.hyperparameters.evaluate(counts, numbers) | given
    updates, ended = values["_updates"], given.get(GO)
    result = {"keep": values["ema_momentum"] * ops.cast(updates > 0, working_dtype()), GO: ended}
    if clock.window() > 1:
        ended = both(ended, clock.ends_window(counts[0]))
        result[GO] = ops.logical_or(ended, ops.equal(updates, 0))  # At first it is the weight.
    if frequency := plan.options.ema_overwrite_frequency:
        result["overwrite"] = both(ended, ops.equal(updates % frequency, frequency - 1))
    return result


def average(plan: Plan, device: Device, block: Block, values: Scalars) -> None:
    keep = device.cast(values["keep"], block.dtype)
    for index in block.indices:
        weight, variable = plan.state.weights[index], plan.state.averages[index]
        if variable is not None:
            now = device.cast(device.read(weight), block.dtype)
            old = device.cast(device.bring(device.read(variable), block.kind.site), block.dtype)
            mean = select(values[GO], now + keep * (old - now), old)
            device.write(variable, mean)
            if "overwrite" in values:
                device.write(weight, ops.where(values["overwrite"], mean, now))
