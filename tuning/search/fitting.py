"""Trains a user's models on the arguments of one `search`, compiling as seldom as is safe."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import keras

import keras_demon
from tuning import storage
from tuning.loop import History, Loop, Snapshot, to_device
from tuning.loop import keras_internals as hooks
from tuning.loop.programs import Programs
from tuning.search.arguments import as_arrays, with_length
from tuning.search.fingerprint import Fingerprint

# TensorFlow never frees an XLA program, so a search compiles only so many optimizer updates.
MAX_XLA_UPDATES = 32

_STEPS = ("fit", "train_step", "test_step", "make_train_function", "make_test_function", "evaluate")
_BATCH_HOOKS = [
    name for name in dir(keras.callbacks.Callback) if "batch" in name or "_test_" in name
]


@dataclass
class _Program:
    """A model that trains in place of every later one with its fingerprint."""

    model: keras.Model
    fingerprint: Fingerprint
    rebuild: Callable[[], keras.Model]
    fresh_optimizer: Snapshot | None = None
    outside: list[int] | None = None
    loops: tuple[Loop, Loop | None] | None = None


class Fitter:
    """Holds the data on the device, and the programs compiled so far.

    Args:
        arguments: Those of `keras.Model.fit`, by name, but `epochs`, `callbacks` and `verbose`.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = with_length(arguments)
        self._arrays = as_arrays(arguments)
        self._on_device: Any = None
        self._traces = 0
        self._programs: Programs[_Program] = Programs()

    def fit(
        self,
        build: Callable[[], keras.Model],
        model: keras.Model,
        fingerprint: Fingerprint,
        epochs: int,
        seed: int,
        callbacks: list[keras.callbacks.Callback],
    ) -> tuple[keras.Model, History]:
        """Train what `build` made. Returns the model that holds the result, perhaps another one."""
        ordinary = _is_ordinary(model)
        share = ordinary and all(map(_leaves_model_alone, callbacks))
        if ordinary and self._arrays and not is_built(model):
            self._build_layers(model)
            fingerprint = Fingerprint(model)
        share = share and is_built(model) and fingerprint.program is not None
        self._programs.note_garbage(model)
        key = _program_key(model, fingerprint) if share else None
        known = self._reuse(key, model, fingerprint) if share else None
        program = known or _Program(model, fingerprint, build)
        if not known:
            self._ration_xla(fingerprint.optimizers)
        if share and not known:
            model.optimizer.build(model.trainable_variables)
            program.fresh_optimizer = Snapshot.take(model.optimizer.variables)
        (hooks.seed_keras if known else keras.utils.set_random_seed)(seed)
        if ordinary and self._arrays and not any(map(_needs_batches, callbacks)):
            history = self._run_loop(program, epochs, seed, callbacks)
        else:
            history = fit_with_keras(
                lambda extra: program.model.fit(
                    **self._arguments, epochs=epochs, callbacks=extra, verbose=0
                ),
                program.model,
                callbacks,
            )
        if share and not known and not hooks.used_global_stream():
            self._programs.add(key, program, model)
        return program.model, history

    def _reuse(
        self, key: Hashable, model: keras.Model, fingerprint: Fingerprint
    ) -> _Program | None:
        """The program for this model, if there is one, set to the model's initial state."""
        program = self._programs.get(key)
        if program is None or program.model is model or program.fresh_optimizer is None:
            return None
        held = program.fingerprint
        if program.outside is None:
            # Layers made outside `build`, such as a pretrained base, must not be written over.
            again = program.rebuild()
            if not is_built(again):
                self._build_layers(again)
            lasting = set(map(id, Fingerprint(again).variables))
            program.outside = [
                i for i, variable in enumerate(held.variables) if id(variable) in lasting
            ]
        if any(held.variables[i] is not fingerprint.variables[i] for i in program.outside):
            return None
        program.fresh_optimizer.restore(program.model.optimizer.variables)
        Snapshot.take(fingerprint.variables).restore(held.variables)
        for optimizer, other in zip(held.optimizers, fingerprint.optimizers, strict=True):
            other.jit_compile = optimizer.jit_compile  # They were equal before any rationing.
            optimizer.take_hyperparameters(other)
        return program

    def _ration_xla(self, optimizers: list[Any]) -> None:
        self._traces += 1
        if self._traces > MAX_XLA_UPDATES and keras.backend.backend() == "tensorflow":
            for optimizer in optimizers:
                if optimizer.jit_compile == "auto":
                    optimizer.jit_compile = False

    def _build_layers(self, model: keras.Model) -> None:
        assert self._arrays
        model(hooks.symbolic_batch(self._arrays[0][0], self._arguments.get("batch_size") or 32))

    def _run_loop(
        self, program: _Program, epochs: int, seed: int, callbacks: list[keras.callbacks.Callback]
    ) -> History:
        model, arguments = program.model, self._arguments
        if program.loops is None:
            assert self._arrays
            self._on_device = self._on_device or [part and to_device(part) for part in self._arrays]
            training, held_out = self._on_device
            batch_size = arguments.get("batch_size") or 32
            size = arguments.get("validation_batch_size") or batch_size
            program.loops = (
                Loop(model, training, batch_size, shuffle=bool(arguments.get("shuffle", True))),
                held_out and Loop(model, held_out, size, training=False),
            )
        loop, validation = program.loops
        for optimizer in program.fingerprint.optimizers:
            optimizer.total_steps = epochs * loop.steps_per_epoch

        def measure() -> dict[str, float]:
            return {f"val_{k}": v for k, v in validation.evaluate().items()} if validation else {}

        history = History()
        for _ in loop.train(
            epochs, seed, history=history, measure=measure, vital=["val_loss"], callbacks=callbacks
        ):
            pass
        return history


class _Recorder(keras.callbacks.Callback):
    """Keeps a `History` of a call of `fit`, and stops it when it diverges."""

    def __init__(self) -> None:
        super().__init__()
        self.history = History()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.history.step += 1
        self._check(logs, "loss")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check(logs, "loss")
        self._check(logs, "val_loss")
        if not self.history.diverged:
            self.history.add_epoch(epoch, logs)

    def _check(self, logs: Any, name: str) -> None:
        if name in logs and not math.isfinite(logs[name]):
            self.history.diverged = self.model.stop_training = True


def fit_with_keras(
    fit: Callable[[list[keras.callbacks.Callback]], Any],
    model: keras.Model,
    callbacks: list[keras.callbacks.Callback],
) -> History:
    """`fit(callbacks)` trains `model`. What it returns, if not a `History`, is the final logs."""
    recorder, optimizers = _Recorder(), Fingerprint(model).optimizers
    scheduled = [optimizer for optimizer in optimizers if optimizer.settings.needing_horizon]
    for optimizer in scheduled:
        optimizer.clock.given_horizon = None  # Each trial's own length is its horizon.
    steered = any(isinstance(callback, keras_demon.DemonOnPlateau) for callback in callbacks)
    horizon = [keras_demon.FitHorizon(scheduled)] if scheduled and not steered else []
    returned = fit([*horizon, *callbacks, recorder])
    if isinstance(returned, dict) and not recorder.history.diverged:
        for name, value in returned.items():
            recorder.history.curves.setdefault(name, [math.nan])[-1] = float(value)
    return recorder.history


def _program_key(model: keras.Model, fingerprint: Fingerprint) -> Hashable:
    """On JAX, a variable that neither the model nor its optimizer tracks is a constant too."""
    tracked = set(map(id, (*model.variables, *model.optimizer.variables)))
    strays = [variable for variable in fingerprint.variables if id(variable) not in tracked]
    return fingerprint.program, storage.digest_arrays(Snapshot.take(strays).values)


def _is_ordinary(model: keras.Model) -> bool:
    """Whether it trains on one device, compiled, with Keras's own steps."""
    strategy = getattr(model, "distribute_strategy", None)
    return (
        not model.run_eagerly
        and (strategy is None or type(strategy).__name__ == "_DefaultDistributionStrategy")
        and keras.distribution.distribution() is None
        and all(getattr(type(model), name) is getattr(keras.Model, name) for name in _STEPS)
    )


def is_built(model: keras.Model) -> bool:
    return bool(model.built) and all(
        is_built(layer) if isinstance(layer, keras.Model) else layer.built for layer in model.layers
    )


def _leaves_model_alone(callback: keras.callbacks.Callback) -> bool:
    """Keras's callbacks and ours change only variables. A user's may change anything."""
    package = type(callback).__module__.partition(".")[0]
    return (
        package in ("keras", "keras_demon") and type(callback) is not keras.callbacks.LambdaCallback
    )


def _needs_batches(callback: keras.callbacks.Callback) -> bool:
    stock = keras.callbacks.Callback
    # DecayOnPlateau listens for the end of validation, and does as well without.
    return type(callback) is not keras_demon.DecayOnPlateau and any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(stock, hook)
        for hook in _BATCH_HOOKS
    )
