"""Steps on JAX: the state stays on the device, and each step reuses its buffers."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tuning.loop.epochs import Steps


def steps(
    model: keras.Model, data: Any, batch_size: int, training: bool, devices: Sequence[Any] = ()
) -> Steps:
    """With several `devices`, XLA splits each batch among them and keeps the result of one."""
    groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
    if training:
        groups.insert(2, model.optimizer.variables)
    model_step = model.train_step if training else model.test_step
    if devices:
        mesh = Mesh(np.array(devices), ("batch",))
        everywhere = NamedSharding(mesh, PartitionSpec())
        split = NamedSharding(mesh, PartitionSpec("batch"))
        data = jax.device_put(data, everywhere)

    def step(state: Any, data: Any, indices: Any) -> Any:
        batch = jax.tree.map(lambda array: array[indices], data)
        if devices:
            batch = jax.lax.with_sharding_constraint(batch, split)
        return [list(group) for group in model_step(state, batch)[1]]

    program = jax.jit(step, donate_argnums=0, **({"out_shardings": everywhere} if devices else {}))

    # Dispatch is asynchronous, so Python stays ahead of the device. Inside an XLA loop,
    # convolutions would be some 20 times slower on a CPU.
    def run(batches: np.ndarray, serial: int) -> None:
        state = [[variable.value for variable in group] for group in groups]
        if devices:
            state = jax.device_put(state, everywhere)
        for indices in batches:
            state = program(state, data, indices)
        for group, values in zip(groups, jax.block_until_ready(state), strict=True):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)

    return run
