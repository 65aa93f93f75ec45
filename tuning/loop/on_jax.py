"""Steps on JAX: the state stays on the device, and each step reuses its buffers."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tuning.loop import feeds, keras_internals, programs, randomness
from tuning.loop.digests import digest_text, digest_values
from tuning.loop.feeds import Arrays, Feed, Logs
from tuning.loop.programs import Programs, Trace


class Steps:
    """With several `devices`, XLA splits each batch among them and keeps the result of one."""

    def __init__(
        self,
        model: keras.Model,
        feed: Feed,
        training: bool,
        kept: Programs,
        devices: Sequence[Any] = (),
    ) -> None:
        self._model, self._training, self._kept = model, training, kept
        self._mesh = Mesh(np.array(devices), ("batch",)) if devices else None
        if not (model.built and model.optimizer.built):
            with randomness.undisturbed():
                keras_internals.build_for(model, feed.sample())
        self._data = self._place(feeds.to_device(feed.data)) if isinstance(feed, Arrays) else None
        self._digests: dict[Any, str | None] = {}
        self._compiled: dict[Any, Any] = {}

    def trace(self, sample: Any) -> Trace:
        if sample is None:
            return Trace(None)
        keras_internals.build_for(self._model, sample)
        return Trace(self._digest(_shapes(feeds.to_device(sample))), is_closed=True)

    def on_rows(self, rows: np.ndarray, serial: int) -> Logs:
        return self._run((self._data, indices) for indices in rows)[1]

    def on_stream(self, iterator: Any, count: int) -> tuple[int, Logs]:
        return self._run((batch, None) for batch in itertools.islice(iterator, count))

    # Dispatch is asynchronous, so Python stays ahead of the device. Inside an XLA loop,
    # convolutions would be some 20 times slower on a CPU.
    def _run(self, batches: Iterable[tuple[Any, Any]]) -> tuple[int, Logs]:
        state, done, logs = None, 0, {}
        try:
            for inputs in batches:
                leaves, structure = jax.tree.flatten(inputs)
                signature = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
                if signature not in self._compiled:
                    self._write_back(state)
                    self._compiled[signature] = self._program(*inputs)
                state = self._place(self._state()) if state is None else state
                logs, state = self._compiled[signature](state, *inputs)
                done += 1
        finally:
            self._write_back(state)
        return done, logs

    def _groups(self) -> list[list[keras.Variable]]:
        model = self._model
        groups = [model.trainable_variables, model.non_trainable_variables]
        return groups + [model.optimizer.variables] * self._training + [model.metrics_variables]

    def _state(self) -> tuple[list[Any], ...]:
        return tuple([variable.value for variable in group] for group in self._groups())

    def _write_back(self, state: Any) -> None:
        if state is not None:
            for group, values in zip(self._groups(), state, strict=True):
                for variable, value in zip(group, values, strict=True):
                    variable.assign(value)

    def _place(self, arrays: Any) -> Any:
        if self._mesh is None:
            return arrays
        return jax.device_put(arrays, NamedSharding(self._mesh, PartitionSpec()))

    def _step(self, state: Any, batch: Any) -> Any:
        model_step = self._model.train_step if self._training else self._model.test_step
        logs, new = model_step(state, batch)
        pairs = zip(new, state, strict=True)
        return logs, tuple([a.astype(b.dtype) for a, b in zip(*x, strict=True)] for x in pairs)

    def _digest(self, batch: Any) -> str | None:
        key = repr(batch)
        if key not in self._digests:
            with randomness.undisturbed(), programs.sketched_updates(self._model):
                # A new function each time: JAX would otherwise answer from its cache.
                sketch = jax.jit(lambda *inputs: self._step(*inputs), keep_unused=True)
                traced = sketch.trace(_shapes(self._state()), batch)
                text = traced.lower().as_text()
            description = f"{text} {traced.out_tree} {digest_values(traced.jaxpr.consts)}"
            self._digests[key] = None if "_callback" in text else digest_text(description)
        return self._digests[key]

    def _program(self, data: Any, indices: Any) -> Any:
        def gather(data: Any, indices: Any) -> Any:
            return data if indices is None else jax.tree.map(lambda array: array[indices], data)

        def step(state: Any, data: Any, indices: Any) -> Any:
            batch = gather(data, indices)
            if self._mesh is not None:
                split = NamedSharding(self._mesh, PartitionSpec("batch"))
                batch = jax.lax.with_sharding_constraint(batch, split)
            return self._step(state, batch)

        batch = _shapes(data, None if indices is None else len(indices))
        keras_internals.build_for(self._model, batch)
        digest = None if self._mesh is not None else self._digest(batch)
        own = programs.signatures(self._model) if self._training else ()
        key = digest and (digest, own, repr(_shapes((data, indices))))
        if (program := self._kept.get(key)) is None:
            everywhere = self._mesh and NamedSharding(self._mesh, PartitionSpec())
            jitted = jax.jit(step, donate_argnums=0, out_shardings=everywhere)
            program = jitted.lower(self._place(self._state()), data, indices).compile()
            self._kept.add(key, program, self._model)
        return program


def _shapes(arrays: Any, rows: int | None = None) -> Any:
    def describe(array: Any) -> Any:
        shape = array.shape if rows is None else (rows, *array.shape[1:])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(describe, arrays)
