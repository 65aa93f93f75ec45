"""Keras's own `fit` with the face of a `Loop`, for what ours cannot run."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import keras

from tuning.loop import keras_internals
from tuning.loop.feeds import Arrays, Feed, Logs


class StockLoop:
    """`arguments` are those of `fit` that `train` and `validation` were opened from. With
    `is_raw`, they have not been through the model's own preprocessing."""

    def __init__(
        self,
        model: keras.Model,
        train: Feed,
        validation: Feed | None,
        arguments: dict[str, Any],
        is_raw: bool = False,
    ) -> None:
        self.model, self.train, self.validation = model, train, validation
        self._arguments = dict(arguments)
        is_prepared = keras_internals.preprocesses(model) and not is_raw
        self._evaluate = (
            functools.partial(keras.Model.evaluate, model) if is_prepared else model.evaluate
        )
        for name, feed in (("x", train), ("validation_data", validation)):
            # The feed has taken a generator's first batches, and gives them back.
            if (
                feed
                and not isinstance(feed, Arrays)
                and isinstance(feed.source, types.GeneratorType)
            ):
                self._arguments[name] = feed.adapter

    def fit(
        self,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        *,
        seed: int = 0,
        initial_epoch: int = 0,
        initial_batch: int = 0,
        validation_freq: Any = 1,
    ) -> None:
        keras_internals.stock_fit(
            self.model,
            **self._arguments,
            epochs=epochs,
            callbacks=list(callbacks),
            initial_epoch=initial_epoch,
            validation_freq=validation_freq,
            verbose=0,
        )

    def evaluate(self) -> Logs:
        given = self._arguments
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
        size = given.get("validation_batch_size") or given.get("batch_size")
        steps = given.get("validation_steps")
        return dict(self._evaluate(x, y, size, 0, sample_weight, steps, return_dict=True))
