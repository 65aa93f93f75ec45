"""Epochs and callbacks, as in `keras.Model.fit`, on top of a backend's compiled steps."""

import importlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import keras

from keras_demon import batch_norm
from tuning.loop import feeds, keras_internals
from tuning.loop.feeds import Feed, Logs
from tuning.loop.programs import Programs, Trace

# How long the device works between two looks at the loss, the progress bar and Ctrl-C.
_BURST_SECONDS = 0.25
_MAX_BURST = 10_000


class Steps(feeds.Steps, Protocol):
    def trace(self, sample: Any) -> Trace:
        """What a step computes on batches like `sample`."""


StepsMaker: TypeAlias = Callable[[keras.Model, Feed, bool, Programs], Steps]


def backend_steps(model: keras.Model, feed: Feed, training: bool, kept: Programs) -> Steps:
    backend = importlib.import_module(f"tuning.loop.on_{keras.backend.backend()}")
    return backend.Steps(model, feed, training, kept)


class Loop:
    """Trains a compiled model in bursts of steps.

    Callbacks get their batch hooks once a burst, as under `steps_per_execution`. One that has a
    method `next_stop(batch)` names the next batch at which a burst must begin.

    Args:
        make_steps: For several devices. Such a loop should have a fixed `burst`, so that all the
            processes of a cluster stop at the same steps.
    """

    def __init__(
        self,
        model: keras.Model,
        train: Feed,
        validation: Feed | None = None,
        *,
        kept: Programs | None = None,
        make_steps: StepsMaker = backend_steps,
        burst: int | None = None,
    ) -> None:
        self.model, self.train, self.validation = model, train, validation
        self._kept, self._make_steps, self._fixed_burst = kept or Programs(), make_steps, burst
        self._steps: dict[bool, tuple[Steps, Any]] = {}
        self._burst = {True: 1, False: _MAX_BURST}

    def steps(self, training: bool) -> Steps:
        """Traced on first use, and again if a callback had Keras make a new function."""
        function = self.model.train_function if training else self.model.test_function
        stamp = function, self.model.optimizer
        if training not in self._steps or self._steps[training][1] != stamp:
            feed = self.train if training else self.validation
            assert feed is not None
            self._steps[training] = self._make_steps(self.model, feed, training, self._kept), stamp
        return self._steps[training][0]

    def forget_traces(self) -> None:
        self._steps.clear()

    def fit(
        self, epochs: int, callbacks: Sequence[keras.callbacks.Callback] = (), **options: Any
    ) -> None:
        with batch_norm.training_on(self.model, *self.train.inputs()):
            self._fit(epochs, callbacks, **options)

    def _fit(
        self,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback],
        *,
        seed: int = 0,
        initial_epoch: int = 0,
        initial_batch: int = 0,
        validation_freq: Any = 1,
    ) -> None:
        model, logs = self.model, None
        listeners = keras.callbacks.CallbackList(
            list(callbacks), model=model, verbose=0, epochs=epochs, steps=self.train.steps
        )
        self.train.rewind()
        model.stop_training = False
        listeners.on_train_begin()
        for epoch in range(keras_internals.first_epoch(model, initial_epoch), epochs):
            if not initial_batch:
                model.reset_metrics()
            listeners.on_epoch_begin(epoch)
            self.train.begin_epoch(seed, epoch)
            logs = self._pass(self.train, True, listeners, initial_batch)
            initial_batch = 0
            if self.validation and keras_internals.validates(model, epoch, validation_freq):
                logs |= {f"val_{name}": x for name, x in self.evaluate(listeners).items()}
            listeners.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if isinstance(model.optimizer, keras.optimizers.Optimizer):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        listeners.on_train_end(logs)

    def evaluate(self, listeners: keras.callbacks.CallbackList | None = None) -> Logs:
        """The loss and the metrics over the validation data."""
        assert self.validation is not None
        listeners = listeners or keras.callbacks.CallbackList(model=self.model)
        self.validation.rewind()
        self.model.stop_evaluating = False
        listeners.on_test_begin()
        self.model.reset_metrics()
        self.validation.begin_epoch()
        logs = self._pass(self.validation, False, listeners)
        listeners.on_test_end(logs)
        return logs

    def _pass(self, feed: Feed, training: bool, listeners: Any, batch: int = 0) -> Logs:
        kind, flag = ("train", "stop_training") if training else ("test", "stop_evaluating")
        pacers = [each for each in listeners.callbacks if training and hasattr(each, "next_stop")]
        logs: Logs = {}
        try:
            while not (feed.has_ended(batch) or (batch and logs and getattr(self.model, flag))):
                getattr(listeners, f"on_{kind}_batch_begin")(batch)
                stops = (each.next_stop(batch) for each in pacers)
                room = [stop - batch for stop in stops if stop is not None and stop > batch]
                count = min([self._fixed_burst or self._burst[training], *room])
                began = time.perf_counter()
                done, last = feed.advance(self.steps(training), batch, count)
                if not done:
                    break
                batch, logs = batch + done, last
                getattr(listeners, f"on_{kind}_batch_end")(batch - 1, logs)
                pace = done / (time.perf_counter() - began)
                # A short burst's time is mostly the call's, so it may only lengthen the next.
                floor = self._burst[training] if done < self._burst[training] else 1
                self._burst[training] = min(
                    max(math.ceil(pace * _BURST_SECONDS), floor), _MAX_BURST
                )
        finally:
            feed.end_epoch()
        return keras_internals.epoch_logs(self.model, logs)
