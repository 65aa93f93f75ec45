"""Cross and Huang's shift-combine parsing, for a whole batch of sentences at once.

A state is the three topmost boundaries (a, b, c) on the stack: (b, c) is the top span and (a, b)
the one below it. A sentence of n words passes through 2n - 1 states, and each state's top span
gets a label or none. Gold spans are rows of (left, right, label), padded with zeros.
"""

from collections.abc import Callable
from typing import Any

from keras import ops


def follow(wants_shift: Callable[[Any, Any], Any], lengths: Any, longest: Any) -> Any:
    """The (batch, 2 * longest - 1, 3) states reached by asking `wants_shift(states, step)`.

    A sentence that is done stays in its last state.
    """
    steps = 2 * longest - 1
    nothing = ops.zeros_like(lengths)[:, None]

    def advance(step: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        stack, visited = carry
        state = ops.stack([stack[:, 2], stack[:, 1], stack[:, 0]], axis=-1)[:, None]
        visited = ops.where((ops.arange(steps) == step)[None, :, None], state, visited)
        can_shift, can_combine = choices(state, lengths)
        shift = can_shift & (wants_shift(state, step) | ~can_combine)
        shifted = ops.concatenate([stack[:, :1] + 1, stack[:, :-1]], axis=1)
        combined = ops.concatenate([stack[:, :1], stack[:, 2:], nothing], axis=1)
        # The reshape tells TensorFlow that the loop keeps the shape.
        return ops.reshape(ops.where(shift, shifted, combined), ops.shape(stack)), visited

    # The stack's top is at index 0, and the first word is on it already.
    stack = nothing + ops.cast(ops.arange(longest + 2) == 0, "int32")
    visited = ops.zeros((ops.shape(lengths)[0], steps, 3), "int32")
    return ops.fori_loop(0, steps, advance, (stack, visited))[1]


def choices(states: Any, lengths: Any) -> tuple[Any, Any]:
    """Whether each state can shift, and whether it can combine."""
    return states[..., 2] < lengths[:, None], states[..., 1] > 0


def reached(states: Any, lengths: Any) -> Any:
    """False for the repeats of a sentence's last state."""
    return ops.arange(ops.shape(states)[1])[None] < 2 * lengths[:, None] - 1


def oracle(states: Any, spans: Any) -> tuple[Any, Any]:
    """Whether to shift, and the top span's label, in any state, also after mistakes.

    Shifting is right if a gold span starts with the top span and reaches further.
    """
    left, right, label = (spans[:, None, :, column] for column in range(3))
    starts, end = left == states[..., 1:2], states[..., 2:3]
    shift = ops.any(starts & (right > end), axis=-1)
    return shift, ops.sum(ops.where(starts & (right == end), label, 0), axis=-1)
