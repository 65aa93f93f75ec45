"""The record that describes a problem."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_zoo.splits import Split, Splits, rows, size

if TYPE_CHECKING:
    import keras


def first_examples(split: Split, limit: int | None, batch_size: int) -> Split:
    return rows(split, slice(limit))


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Data, model, loss and metric, with the batch size and budgets to train them under.

    A function may be given as "module:name", and is then imported on first use.

    Attributes:
        name: What `model_zoo.get` and the command line call it.
        parameters: The number of trainable values.
        batch_size: The default number of examples in a batch.
        epochs: The budgets that results are published for.
        metric: The name of what `evaluate` returns.
        data: `data(data_dir) -> Splits`.
        model: `model(splits, batch_size) -> keras.Model`, built but not compiled.
        loss: Anything that `keras.Model.compile` takes.
        score: `score(model, split) -> float`. The default is a classifier's error in %.
        maximize: Whether a higher metric is better.
        shuffle: False if batches must come in order, because state is carried between them.
        clipping: Gradient clipping, as Keras optimizer arguments.
        jit_on_cpu: Whether compiling the whole step with XLA pays on a CPU under TensorFlow.
        arrange: `arrange(split, limit, batch_size) -> Split`, from `data`'s examples to rows.
        final_step: `final_step(**options)` checks the options of `finish`, and returns the
            step itself, a function `(model, splits, out_dir) -> dict`.
    """

    name: str
    parameters: int
    batch_size: int
    epochs: tuple[int, ...]
    metric: str
    data: Callable[[Path | None], Splits] | str
    model: Callable[[Splits, int], keras.Model] | str
    loss: Any
    score: Callable[[keras.Model, Split], float] | str = "model_zoo.scoring:error_percent"
    maximize: bool = False
    shuffle: bool = True
    clipping: dict[str, Any] = field(default_factory=dict, hash=False)
    jit_on_cpu: bool = False
    arrange: Callable[[Split, int | None, int], Split] = first_examples
    final_step: Callable[..., Callable[..., Mapping[str, float]]] | str | None = None

    def load(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        holdout: bool = False,
        limit: int | None = None,
        batch_size: int | None = None,
    ) -> Splits:
        """Read the data, or raise `DataError`.

        Args:
            data_dir: A folder of the publishers' files. Without it, tensorflow-datasets is used.
            holdout: With no official validation split, take the training set's last tenth as one.
            limit: Keep the first `limit` examples of each split.
            batch_size: Decides the order of rows where state is carried between batches.
        """
        check_count("limit", limit)
        batch_size = self._batch_size(batch_size)
        splits = _resolve(self.data)(None if data_dir is None else Path(data_dir).expanduser())
        if holdout:
            splits = splits.hold_out()
        splits = splits.map(lambda split: self.arrange(split, limit, batch_size))
        return splits if self.shuffle else replace(splits, batch_size=batch_size)

    def build(
        self,
        optimizer: keras.optimizers.Optimizer | str,
        splits: Splits,
        *,
        batch_size: int | None = None,
        l2: bool = True,
        **compile_arguments: Any,
    ) -> keras.Model:
        """A new compiled model. Give `optimizer` the problem's `clipping` yourself.

        `l2=False` takes the weights' penalties out of the loss, for decoupled weight decay.
        """
        from model_zoo import backend

        batch_size = self._batch_size(splits.batch_size if batch_size is None else batch_size)
        if splits.batch_size not in (None, batch_size):
            raise ValueError(
                f"These rows are ordered for batches of {splits.batch_size}."
                f" Pass batch_size={batch_size} to `load` as well."
            )
        model = _resolve(self.model)(splits, batch_size)
        if not l2:
            for weight in model.weights:
                weight.regularizer = None
        if self.jit_on_cpu and backend.is_one_tensorflow_cpu():
            compile_arguments.setdefault("jit_compile", True)
        model.compile(optimizer=optimizer, **{"loss": _resolve(self.loss), **compile_arguments})
        return model

    def start_epoch(self, model: keras.Model) -> None:
        """Clear the state that the model carries between batches, if any."""
        from model_zoo import state

        state.clear_carried(model)

    def epoch_callback(self) -> keras.callbacks.Callback:
        """A callback for `fit` that does what `start_epoch` does."""
        from model_zoo import state

        return state.ClearCarried()

    def evaluate(self, model: keras.Model, split: Split | None) -> float:
        """The metric on a split. It is repeatable, and changes nothing in the model."""
        if split is None:
            raise ValueError(
                f"{self.name} has no validation split unless loaded with holdout=True."
            )
        if not size(split):
            raise ValueError("Cannot evaluate on a split with no examples.")
        return float(_resolve(self.score)(model, split))

    def finish(
        self, model: keras.Model, splits: Splits, out_dir: str | os.PathLike[str], **options: Any
    ) -> dict[str, float]:
        """Run the step that follows training, if there is one, and return its figures."""
        return dict(self._final_step(options)(model, splits, Path(out_dir)))

    def check_finish(self, **options: Any) -> None:
        """Raise now, before any training, if `finish` would refuse these options."""
        self._final_step(options)

    def _final_step(self, options: dict[str, Any]) -> Callable[..., Mapping[str, float]]:
        if self.final_step is not None:
            return _resolve(self.final_step)(**options)
        if options:
            raise ValueError(f"{self.name} has no final step to take {', '.join(options)}.")
        return lambda *_: {}

    def _batch_size(self, batch_size: int | None) -> int:
        check_count("batch_size", batch_size)
        return batch_size or self.batch_size


def _resolve(value: Any) -> Any:
    return pkgutil.resolve_name(value) if isinstance(value, str) and ":" in value else value


def check_count(name: str, value: int | None, least: int = 1) -> None:
    if value is not None and (not isinstance(value, Integral) or value < least):
        raise ValueError(f"`{name}` must be an integer of at least {least}. Received: {value!r}")
