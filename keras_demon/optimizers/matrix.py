"""What SOAP and Muon share: a rule for the matrices, and their own for every other weight."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras import ops

from keras_demon.checks import NON_NEGATIVE, check_count, check_pattern
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.views import View, views_of
from keras_demon.rule import Rule, Values
from keras_demon.tensors import Shape, Variable


class MatrixOptimizer(Optimizer):
    """
    Args:
        matrices: A dict from patterns, which are searched in the weights' paths, to the number of
            leading axes that are a matrix's inputs. 0 means no matrix. The first match counts.
        max_precondition_dim: The longest side that is worked on as a whole.
        warmup_steps: The rate rises in a straight line over this many updates.
    """

    warmup_steps = Hyperparameter(NON_NEGATIVE)
    options: ClassVar[tuple[str, ...]] = ("matrices", "max_precondition_dim")
    takes_output_layer: ClassVar[bool]

    def __init__(
        self,
        *args: Any,
        matrices: Mapping[str, int] | None = None,
        max_precondition_dim: int = 1024,
        warmup_steps: Any = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        try:
            chosen = dict(matrices or {})  # A config has it as pairs.
        except (TypeError, ValueError):
            raise ValueError(f"`matrices` must be a dict. Received: {matrices=}") from None
        self.matrices = tuple(
            (check_pattern("matrices", pattern), check_count("matrices", inputs, minimum=0))
            for pattern, inputs in chosen.items()
        )
        self.max_precondition_dim = check_count("max_precondition_dim", max_precondition_dim)
        self.warmup_steps = warmup_steps

    def matrix_rule(self, view: View) -> Rule:
        raise NotImplementedError

    def rules_for(self, weights: Sequence[Variable]) -> list[Rule]:
        return [self.matrix_rule(view) if view else self for view in self._views(weights)]

    def matrix_shapes(self, weights: Sequence[Variable]) -> list[Shape | None]:
        """The (fan_in, fan_out) that it takes each of a model's trainable weights for, or None."""
        return [view and view.shape for view in self._views(weights)]

    def _views(self, weights: Sequence[Variable]) -> list[View | None]:
        views = views_of(weights, dict(self.matrices), self.takes_output_layer)
        return [x if x and min(x.shape[-2:]) <= self.max_precondition_dim else None for x in views]

    def prepare(self, h: Values) -> None:
        h.learning_rate = h.learning_rate * (h.step / ops.maximum(h.warmup_steps, h.step))
        super().prepare(h)
