"""Steps on torch, which runs them eagerly, and so has no program to share."""

import contextlib
import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import keras
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tuning.loop import feeds, keras_internals, programs, randomness
from tuning.loop.digests import digest_text, digest_values
from tuning.loop.feeds import Arrays, Feed, Logs
from tuning.loop.programs import Programs, Trace


class Steps:
    def __init__(self, model: keras.Model, feed: Feed, training: bool, kept: Programs) -> None:
        self._model, self._training = model, training
        self._step = model.train_step if training else model.test_step
        with randomness.undisturbed():
            keras_internals.build_for(model, feed.sample())
        self._data = feeds.to_device(feed.data) if isinstance(feed, Arrays) else None

    def trace(self, sample: Any) -> Trace:
        """The operations of a real step, which is then undone. What a step of the user's own
        does to Python's state could not be."""
        if sample is None or keras_internals.has_own_steps(self._model):
            return Trace(None)
        model, batch, recording = self._model, feeds.to_device(sample), _Recording()
        recording.name(batch)
        try:
            with (
                randomness.undisturbed(),
                programs.sketched_updates(model),
                self._mode(),
                recording,
            ):
                recording.name(self._step(batch))
        finally:
            model.zero_grad()
            changed = recording.undo()
        own = {variable.value.data_ptr() for variable in programs.own_variables(model)}
        return Trace(recording.digest(own), is_closed=changed <= own)

    def on_rows(self, rows: np.ndarray, serial: int) -> Logs:
        with self._mode():
            for offset, indices in enumerate(keras.ops.convert_to_tensor(rows, "int64")):
                if self._training:
                    # An unseeded Dropout draws from torch's own stream, which no variable holds.
                    seed = np.random.SeedSequence(serial + offset).generate_state(1)[0]
                    torch.manual_seed(int(seed))
                logs = self._step(keras.tree.map_structure(itemgetter(indices), self._data))
        return dict(logs)

    def on_stream(self, iterator: Any, count: int) -> tuple[int, Logs]:
        done, logs = 0, {}
        with self._mode():
            for batch in itertools.islice(iterator, count):
                done, logs = done + 1, self._step(batch)
        return done, logs

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        self._model.train(self._training)
        try:
            with torch.set_grad_enabled(self._training):
                yield
        finally:
            self._model.eval()


class _Recording(TorchDispatchMode):
    """Writes down each operation, and keeps a copy of each tensor that came from outside."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._places: dict[int, int] = {}
        self._alive: list[Any] = []  # So that no id is used twice.
        self._outside: list[tuple[Any, Any]] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        inputs = keras.tree.flatten([arguments, keywords or {}])
        for tensor in filter(torch.is_tensor, inputs):
            if id(tensor) not in self._places and not self._is_saved_copy(tensor):
                self._outside.append((tensor, tensor.detach().clone()))
        self._lines.append(str(operation))
        self.name(inputs)
        result = operation(*arguments, **(keywords or {}))
        self.name(list(filter(torch.is_tensor, keras.tree.flatten(result))))
        return result

    def _is_saved_copy(self, tensor: Any) -> bool:
        """Autograd hands the backward pass new objects over the forward pass's memory."""
        return tensor.grad_fn is not None

    def name(self, values: Any) -> None:
        for path, value in keras.tree.flatten_with_path(values):
            if torch.is_tensor(value):
                self._alive.append(value)
                value = self._places.setdefault(id(value), len(self._places)), value.dtype
            self._lines.append(repr((path, value)))

    def undo(self) -> set[int]:
        """Returns the addresses of the tensors that the step had changed."""
        changed = set()
        with torch.no_grad():
            for tensor, before in reversed(self._outside):
                if tensor.shape == before.shape and not torch.equal(tensor, before):
                    tensor.copy_(before)
                    changed.add(tensor.data_ptr())
        return changed

    def digest(self, variables: set[int]) -> str:
        """Of the operations, and of what they read but at these addresses."""
        constants = [before for now, before in self._outside if now.data_ptr() not in variables]
        return digest_text("\n".join([*self._lines, digest_values(constants)]))
