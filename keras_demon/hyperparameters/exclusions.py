"""Which weights are left out of weight decay."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from keras_demon.checks import check_pattern
from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.tensors import Variable, path_of, without_model


class Exclusions:
    """Those of Keras's method, which Keras records, and of tensorflow-addons' argument."""

    def __init__(self, owner: KerasOptimizer, patterns: Sequence[str] | None) -> None:
        name = "exclude_from_weight_decay"
        if not isinstance(patterns, list | tuple | None):
            raise ValueError(f"`{name}` must be a list of patterns. Received: {name}={patterns!r}")
        self._owner = owner
        self._patterns = [check_pattern(name, pattern) for pattern in patterns or ()]
        self.listed: list[str] = []  # The paths of the weights in `var_list`.
        self.mask: list[bool] = []  # From a config, or else from `build`.

    def build(self, weights: list[Variable]) -> list[bool]:
        """Whether each weight decays."""
        mask = self.mask if len(self.mask) == len(weights) else [False] * len(weights)
        if self.mask and mask is not self.mask:
            warnings.warn(
                "The trainable weights differ from the saved optimizer's, so those that it "
                "excluded from weight decay by `var_list` are no longer excluded.",
                stacklevel=2,
            )
        decays = [
            not masked and keras_hooks.decays(self._owner, weight) and not self._matches(weight)
            for masked, weight in zip(mask, weights, strict=True)
        ]
        by_position = any(mask) or keras_hooks.decay_exclusions(self._owner)[1]
        self.mask = [not decay for decay in decays] if by_position else []
        return decays

    def _matches(self, weight: Variable) -> bool:
        # tensorflow-addons searched the whole of a name such as "dense/bias:0".
        path = path_of(weight)
        return any(re.search(x, text) for x in self._patterns for text in (path, f"{path}:0"))

    def describe(self) -> str:
        names, keys = keras_hooks.decay_exclusions(self._owner)
        from_config = [] if keys else self.mask
        return repr((names, sorted(keys), self.listed, self._patterns, from_config))

    def get_config(self) -> dict[str, Any]:
        # Before `build` their places are unknown, so a copy must find listed weights by path.
        paths = [] if self.mask else self.listed
        listed = [f"(^|/){re.escape(x)}$|^{re.escape(without_model(x))}$" for x in paths]
        config = {
            "exclude_from_weight_decay": self._patterns + listed,
            "undecayed_names": keras_hooks.decay_exclusions(self._owner)[0],
            "undecayed_mask": list(self.mask),
        }
        return {key: value for key, value in config.items() if value}
