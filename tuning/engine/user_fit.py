"""From a user's call of `fit` to a `Fit`: its loop, its horizon and its evidence."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import keras

import keras_demon
from keras_demon import saving
from tuning import storage
from tuning.engine import callbacks as known
from tuning.engine import evidence, rates
from tuning.engine.evidence import Evidence, Streams
from tuning.engine.fit import Fit
from tuning.engine.prefixes import Course
from tuning.errors import UsageError
from tuning.loop import feeds, keras_internals, programs
from tuning.loop.digests import digest_values
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays, Feed, Stream
from tuning.loop.programs import Programs
from tuning.loop.stock import StockLoop

_DATA = ("x", "y", "sample_weight")
_OWN_HORIZON = (keras_demon.FitHorizon, keras_demon.DemonOnPlateau)


class UserFits:
    """What the fits of one search share: programs, and what is known of their data.

    Attributes:
        note: Gets a line for each saving that is off.
    """

    def __init__(self) -> None:
        self.programs, self._streams = Programs(), Streams()
        self.note: Callable[[str], None] = lambda line: None

    def prepare(
        self, model: keras.Model, arguments: dict[str, Any], seed: int, alone: bool, share: float
    ) -> Fit:
        """`alone` says that no code of the user's runs around this call. With a `share` below 1,
        the run is that much shorter, and its schedules that much quicker."""
        if not model.compiled:
            raise UsageError("The model is not compiled: call `compile` in `build`.")
        given = {name: value for name, value in arguments.items() if name != "verbose"}
        epochs = range(given.pop("initial_epoch", 0), given.pop("epochs", 1))
        callbacks = _callbacks(model, given.pop("callbacks", None))
        validation_freq = given.pop("validation_freq", 1)
        given = _with_validation_data(given)
        train, validation = _feeds(given)
        if share < 1 and len(epochs):
            epochs, callbacks = _shorten(share, model, train, given, epochs, callbacks)
        loop = self._open(model, train, validation, given, callbacks)
        fit = Fit(
            loop=loop,
            epochs=epochs.stop,
            callbacks=callbacks,
            initial_epoch=epochs.start,
            validation_freq=validation_freq,
        )
        steered = [] if any(isinstance(x, _OWN_HORIZON) for x in callbacks) else _unbounded(model)
        fit.evidence, is_closed = self._examine(fit, count=bool(steered))
        names = ("steps_per_epoch", "validation_steps")
        order = [str(given.get("shuffle", True)), *map(given.get, names), validation_freq]
        fit.evidence.add("order", repr(order))
        fit.evidence.add("epochs", repr(epochs))
        are_known = all(map(known.is_known, callbacks))
        fit.resumable = is_closed and are_known and _restarts(loop.train) and not epochs.start
        if alone and fit.resumable and _is_foreseeable(fit):
            assert loop.train.steps
            for optimizer in steered:
                optimizer.total_steps = epochs.stop * loop.train.steps
            fit.course = _course(fit, seed, epochs.stop * loop.train.steps)
        elif steered:
            callbacks.insert(0, keras_demon.FitHorizon(steered))
        if isinstance(loop, Loop) and not are_known:
            loop.forget_traces()  # In Keras, a callback can change the model before its trace.
        return fit

    def evaluator(
        self, model: keras.Model, data: Any, arguments: dict[str, Any]
    ) -> Loop | StockLoop:
        """A loop whose validation data is `data`, in the batches of a fit with these arguments."""
        size = arguments.get("validation_batch_size") or arguments.get("batch_size")
        feed = feeds.open_feed(keras.utils.unpack_x_y_sample_weight(data), size, None)
        given = {"validation_data": data, "batch_size": size}
        if keras_internals.preprocesses(model):
            return StockLoop(model, feed, feed, given, is_raw=True)
        return self._open(model, feed, feed, given, [], modes=(False,))

    def digest_of(self, feed: Feed) -> str | None:
        return self._streams.observe(feed, 1).digest

    def _open(
        self,
        model: keras.Model,
        train: Feed,
        validation: Feed | None,
        given: dict[str, Any],
        callbacks: list[Any],
        modes: tuple[bool, ...] = (True, False),
    ) -> Loop | StockLoop:
        each = [
            type(callback).__name__ for callback in callbacks if known.needs_each_batch(callback)
        ]
        reason = "the model runs eagerly, on several devices, or in a loop of its own"
        if not keras_internals.needs_stock_loop(model):
            burst = model.steps_per_execution if each else None
            loop = Loop(model, train, validation, kept=self.programs, burst=burst)
            try:
                for training in modes[: 2 if validation else 1]:
                    loop.steps(training)
            except UsageError:
                raise
            except Exception as error:  # If the fault is the model's, `fit` will say so.
                summary = str(error).strip().partition("\n")[0].rstrip(".")
                reason = f"a step cannot be traced ahead of its batches ({summary})"
            else:
                if each:
                    self.note(f"Steps run one at a time, since {each[0]} acts on each batch.")
                return loop
        self.note(f"Keras's own loop trains, and each trial compiles anew, since {reason}.")
        return StockLoop(model, train, validation, given)

    def _examine(self, fit: Fit, count: bool) -> tuple[Evidence, bool]:
        """Also says whether the model and its optimizers hold all of the steps' state."""
        loop, model, found, is_closed = fit.loop, fit.model, Evidence(), True
        epochs = range(fit.initial_epoch, fit.epochs)
        for training, feed in ((True, loop.train), (False, loop.validation)):
            if feed is not None:
                name = "training" if training else "validation"
                seen = self._streams.observe(
                    feed, len(epochs) if training else 1, count and training
                )
                trace = evidence.trace(loop, training, seen.sample)
                found.add(f"{name} data", seen.digest, f"the {name} data")
                found.add(f"{name} step", trace.digest, "the model's code")
                is_closed &= trace.is_closed
                if training:
                    feed.steps = feed.steps or seen.length
                    fit.sample = keras.utils.unpack_x_y_sample_weight(seen.sample)[0]
        found.facts |= evidence.of_state(model).facts
        facts, unknown = known.describe(fit.callbacks, epochs, model.optimizer)
        found.add("callbacks", facts)
        found.unchecked += [f"the callback {name}" for name in dict.fromkeys(unknown)]
        return found, is_closed


def _feeds(given: dict[str, Any]) -> tuple[Feed, Feed | None]:
    size = given.get("batch_size")
    train = feeds.open_feed(
        (given.get("x"), given.get("y"), given.get("sample_weight")),
        size,
        given.get("steps_per_epoch"),
        given.get("shuffle", True),
        given.get("class_weight"),
    )
    if "validation_data" not in given:
        return train, None
    held_out = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
    size = given.get("validation_batch_size") or size
    return train, feeds.open_feed(held_out, size, given.get("validation_steps"))


def _shorten(
    share: float,
    model: keras.Model,
    train: Feed,
    given: dict[str, Any],
    epochs: range,
    callbacks: list[Any],
) -> tuple[range, list[Any]]:
    """Whole epochs, or else part of one."""
    whole = max(int(len(epochs) * share), 1)
    speed = pace = len(epochs) / whole
    if train.steps and len(epochs) * share < 1:
        steps = math.ceil(train.steps * len(epochs) * share)
        speed *= train.steps / steps
        train.cut(steps)
        given |= {"steps_per_epoch": steps, "batch_size": given.get("batch_size") or 32}
    rates.hasten(model.optimizer, speed)
    for optimizer in keras_demon.optimizers_of(model):
        optimizer.forget_horizon()
    callbacks = [
        keras_demon.FitHorizon(epochs=math.ceil(each.epochs / pace))
        if isinstance(each, keras_demon.FitHorizon) and each.epochs
        else each
        for each in rates.with_scheduler_changed(callbacks, speed=pace)
    ]
    return epochs[:whole], callbacks


def _callbacks(model: keras.Model, given: Any) -> list[keras.callbacks.Callback]:
    """Without a plain `FitHorizon()`, which every fit of a trial has where it needs one."""
    listed = keras.tree.flatten(getattr(given, "callbacks", given) or [])
    has_ours = bool(keras_demon.optimizers_of(model))
    return [
        each
        for each in listed
        if type(each) is not keras_demon.FitHorizon or (has_ours and each.epochs)
    ]


def _with_validation_data(given: dict[str, Any]) -> dict[str, Any]:
    share = given.pop("validation_split", 0)
    if not share or "validation_data" in given:
        return given
    data = tuple(map(given.get, _DATA))
    if keras_internals.are_arrays(data):
        feeds.count_examples(data)
    try:
        data, held_out = keras_internals.split_off_validation(data, share)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return given | dict(zip(_DATA, data, strict=True), validation_data=held_out)


def _unbounded(model: keras.Model) -> list[keras_demon.Optimizer]:
    """The optimizers that need a horizon, and were given none."""
    ours = keras_demon.optimizers_of(model)
    return [x for x in ours if x.needs_horizon and not x.clock.given_horizon]


def _restarts(feed: Feed) -> bool:
    """Whether an epoch's batches owe nothing to the epochs before it, but for a shuffle."""
    if not isinstance(feed, Stream):
        return True
    remembers = inspect.isgenerator(feed.source) or isinstance(feed.source, keras.utils.PyDataset)
    return not (feed.source is None or feed.steps_per_epoch or remembers)


def _is_foreseeable(fit: Fit) -> bool:
    """Whether the optimizer's schedules alone decide what each step does."""
    model = fit.model
    return (
        isinstance(fit.loop.train, Arrays)
        and not (fit.callbacks or keras_internals.has_own_steps(model))
        and programs.signed_optimizers(model) == programs.held_optimizers(model)
        and int(model.optimizer.iterations) == 0
    )


def _course(fit: Fit, seed: int, total_steps: int) -> Course:
    assert fit.evidence is not None
    optimizer = fit.model.optimizer
    facts = {k: v for k, v in fit.evidence.facts.items() if k not in ("optimizer", "epochs")}
    state = digest_values(saving.read_state(optimizer, hyperparameters=False))
    family = [facts, seed, repr(optimizer.signature()), state]
    return Course(storage.digest(family), dict(optimizer.preview(total_steps)))
