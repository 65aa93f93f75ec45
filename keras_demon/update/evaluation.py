"""Swaps a rule's evaluation weights into the model, and the training weights back."""

import zlib

import keras
import numpy as np
from keras import ops

from keras_demon.backends.base import Backend
from keras_demon.hyperparameters.values import Hyperparameters
from keras_demon.rule import ModelRule, Values, has_evaluation_weight
from keras_demon.tensors import Variable, dtype_of, path_of
from keras_demon.update.block_rule import in_precision
from keras_demon.update.blocks import Block
from keras_demon.update.state import State

_NEVER = -1


class Evaluation:
    """All that it knows is in variables, so a save at any moment resumes exactly."""

    def __init__(
        self, rule: ModelRule, state: State, hyperparameters: Hyperparameters, backend: Backend
    ) -> None:
        self._rule, self._state, self._backend = rule, state, backend
        self._hyperparameters = hyperparameters
        self.training: dict[int, Variable] = {}  # By the weight's index.
        for index, weight in enumerate(state.weights):
            if not _evaluates(state.block_of[index]):
                continue
            name = f"{path_of(weight).replace('/', '_')}_training"
            shape = state.shapes[index]
            self.training[index] = state.add(name, 0.0, dtype_of(weight), shape, weight)
        # The count of calls at the swap: a step that is taken regardless leaves it behind.
        self.swapped_at = state.add("swapped_at", _NEVER, "int")
        self.checksums = state.add("checksums", np.zeros(len(self.training), int), "int")

    @staticmethod
    def is_needed(blocks: list[Block]) -> bool:
        return any(map(_evaluates, blocks))

    @property
    def is_swapped(self) -> bool:
        return int(self.swapped_at.numpy()) == int(self._hyperparameters.clock.calls.numpy())

    def swap_in(self) -> bool:
        """Give the model the evaluation weights. Returns whether it lacked them."""
        if self.is_swapped or not self._hyperparameters.clock.has_updated:
            return False
        h = Values(**self._hyperparameters.now())
        self._rule.prepare(h)
        scalars, checksums = keras.tree.map_structure(ops.convert_to_numpy, vars(h)), []
        for index, kept in self.training.items():
            weight, block = self._state.weights[index], self._state.block_of[index]
            with self._backend.variable_scope(weight):
                kept.assign(ops.copy(weight))
                values = keras.tree.map_structure(ops.convert_to_tensor, scalars)
                w = ops.cast(ops.convert_to_tensor(weight), block.dtype)
                slots = self._state.slots_of(index, w)
                h = Values(**in_precision(values, block.dtype))
                # On JAX, two variables that shared a buffer would free it twice in `fit`.
                new = ops.copy(block.kind.rule.evaluation_weight(w, slots, h))
                new = ops.cast(new, dtype_of(weight))
                constraint = getattr(weight, "constraint", None)
                weight.assign(new if constraint is None else constraint(new))
            checksums.append(_checksum(weight))
        self.checksums.assign(checksums)
        self.swapped_at.assign(int(self._hyperparameters.clock.calls.numpy()))
        return True

    def swap_out(self) -> None:
        """Give back the training weights. A weight that was set meanwhile starts from there."""
        if not self.is_swapped:
            return
        for (index, kept), left in zip(self.training.items(), self.checksums.numpy(), strict=True):
            weight = self._state.weights[index]
            with self._backend.variable_scope(weight):
                if _checksum(weight) == left:
                    weight.assign(ops.copy(kept))
                else:
                    self._state.restart(index)
        self.swapped_at.assign(_NEVER)


def _evaluates(block: Block) -> bool:
    return has_evaluation_weight(block.kind.rule) and not block.overwritten


def _checksum(weight: Variable) -> int:
    return zlib.crc32(np.asarray(weight.numpy()).tobytes()) >> 1  # So that it fits in an int32.
