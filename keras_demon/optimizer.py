"""The Keras face of every optimizer: its constructor, `build`, `apply` and its config."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_demon import backends
from keras_demon.backends.variables import Variables
from keras_demon.checks import NON_NEGATIVE, POSITIVE, UNIT, check_choice, check_count, suggestion
from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.hyperparameters.clock import Clock
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.hyperparameters.exclusions import Exclusions
from keras_demon.hyperparameters.multipliers import Given, Multipliers
from keras_demon.hyperparameters.rate_scale import Rate
from keras_demon.hyperparameters.sources import form_of
from keras_demon.hyperparameters.values import Hyperparameters
from keras_demon.rule import ModelRule, slots_of
from keras_demon.saving.archive import Archive
from keras_demon.saving.entries import Entry, read
from keras_demon.tensors import Tensor, Variable, path_of
from keras_demon.update.blocks import form_blocks
from keras_demon.update.clipping import CLIPPING
from keras_demon.update.evaluation import Evaluation
from keras_demon.update.followers import Followers
from keras_demon.update.gradients import check_gradients
from keras_demon.update.plan import Options, Plan
from keras_demon.update.state import State
from keras_demon.update.updater import Updater


class Optimizer(ModelRule, KerasOptimizer):
    """A Keras optimizer whose hyperparameters take schedules, and whose update is compiled.

    A subclass declares its `Hyperparameter`s, and writes `slots` and `rule`: see `Rule`. Every
    keras-demon optimizer takes the arguments of `keras.optimizers.Optimizer`, and also:

    Args:
        total_steps: The horizon that schedules stretch over, in calls of `apply`. Leave it out
            if `FitHorizon` sets it.
        rate_multipliers: A dict from layers, or from patterns that are searched in the weights'
            paths, to multipliers of the learning rate. The first match counts.
        rate_scale: The attribute `learning_rate` is the rate over this. `from_keras` sets it.
        exclude_from_weight_decay: Patterns that are searched in the weights' paths, as in
            tensorflow-addons.
        jit_compile: Whether to compile the update. "auto" means XLA on TensorFlow (wherever Keras
            allows it) and on JAX, and no compiler on torch, where True means `torch.compile`.
        scale_weight_decay: True, as in Keras, shrinks weights by `learning_rate * weight_decay`
            each step. False, as in tensorflow-addons, shrinks them by `weight_decay`.
        sync_period, slow_step_size: Either turns on `Lookahead`.
        start_averaging, average_period: Either turns on `SWA`.
    """

    learning_rate = Rate(NON_NEGATIVE)
    weight_decay = Hyperparameter(NON_NEGATIVE, optional=True)
    clipnorm = Hyperparameter(POSITIVE, optional=True)
    clipvalue = Hyperparameter(POSITIVE, optional=True)
    global_clipnorm = Hyperparameter(POSITIVE, optional=True)
    ema_momentum = Hyperparameter(UNIT)

    momentum_name: ClassVar[str | None] = None
    options: ClassVar[tuple[str, ...]] = ()  # The rule's arguments that are fixed in its program.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # Other frameworks' defaults, for `get`.
    _followers = Followers()

    def __init__(
        self,
        learning_rate: Any,
        *,
        total_steps: int | None = None,
        rate_multipliers: Given | None = None,
        rate_scale: float = 1.0,
        jit_compile: bool | str = "auto",
        weight_decay: Any = None,
        exclude_from_weight_decay: Sequence[str] | None = None,
        scale_weight_decay: bool = True,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        sync_period: int | None = None,
        slow_step_size: float | None = None,
        start_averaging: int | None = None,
        average_period: int | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        for key, value in unknown.items():
            raise ValueError(
                f"{type(self).__name__} has no argument {key}={value!r}. "
                + suggestion(key, self.argument_names())
            )
        limits = zip(CLIPPING, (clipnorm, clipvalue, global_clipnorm), strict=True)
        clipping = {key: None if limit == 0 else limit for key, limit in limits}
        accumulation = gradient_accumulation_steps or None
        super().__init__(
            learning_rate=lambda: self.learning_rate,  # Keras then makes no variable of its own.
            use_ema=check_choice("use_ema", use_ema),
            ema_overwrite_frequency=ema_overwrite_frequency
            and check_count("ema_overwrite_frequency", ema_overwrite_frequency),
            gradient_accumulation_steps=accumulation
            and check_count("gradient_accumulation_steps", accumulation, minimum=2),
            loss_scale_factor=None
            if loss_scale_factor is None
            else POSITIVE.check("loss_scale_factor", loss_scale_factor),
            name=name,
            **clipping,
        )
        self.jit_compile = check_choice("jit_compile", jit_compile, ("auto", True, False))
        self.scale_weight_decay = check_choice("scale_weight_decay", scale_weight_decay)
        self.follow_with(
            sync_period=sync_period,
            slow_step_size=slow_step_size,
            start_averaging=start_averaging,
            average_period=average_period,
        )
        self.backend = backends.current()
        self._factory = Variables(self, self.backend)
        self.clock = Clock(keras_hooks.apply_counter(self), self._factory, self._window)
        # A row each for DecayOnPlateau and DemonOnPlateau, so that every kind of save holds them.
        self.plateaus = self._factory.add("plateaus", np.zeros((2, 3)), "float32")
        self.hyperparameters = Hyperparameters(self.clock, self._factory, self._missing_slots)
        self._multipliers = Multipliers(self._factory)
        self._exclusions = Exclusions(self, exclude_from_weight_decay)
        self._evaluation: Evaluation | None = None
        self._updater = Updater(self._plan, lambda: self.variables, self.backend)
        self.archive = Archive(
            self.hyperparameters, self._multipliers, self.plateaus, self._describe
        )
        self.exclude_from_weight_decay()  # Keras's record of them is then always there to read.
        self.learning_rate = learning_rate
        self.hyperparameters.rate_scale = POSITIVE.check("rate_scale", rate_scale)
        self.weight_decay = weight_decay
        self.ema_momentum = ema_momentum
        for key, limit in clipping.items():
            setattr(self, key, limit)
        if total_steps is not None:
            self.total_steps = total_steps
        self.hyperparameters.constructed["total_steps"] = repr(self.clock.given_horizon)
        if rate_multipliers is not None:
            self.set_rate_multipliers(rate_multipliers)
        self._offer_to_checkpoints("run", self.archive.run_entries)
        self._offer_to_checkpoints("epoch", self.archive.epoch_entries)

    if not TYPE_CHECKING:  # mypy would take it to allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            declared = getattr(type(self), name, None)
            if not isinstance(declared, Hyperparameter):
                super().__setattr__(name, value)
            elif hasattr(self, "hyperparameters"):  # Keras's constructor comes earlier.
                declared.__set__(self, value)  # Keras would adopt a value that is a variable.

    @classmethod
    def argument_names(cls) -> set[str]:
        """All that its constructor takes."""
        constructors = (vars(c).get("__init__") for c in cls.mro() if issubclass(c, Optimizer))
        signatures = map(inspect.signature, filter(None, constructors))
        parameters = (p for signature in signatures for p in signature.parameters.values())
        return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} - {
            "self"
        }

    # Training.

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if self.built:  # Keras 3.15 would accept it, and the compiled update would not notice.
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        super().exclude_from_weight_decay(var_list, var_names)
        self._exclusions.listed = list(map(path_of, var_list or ()))

    def follow_with(self, **arguments: Any) -> None:
        """Set the constructor's arguments for Lookahead or SWA."""
        if self.built:
            raise ValueError("Turn on Lookahead or SWA before the optimizer is built.")
        vars(self)["_followers"] = followers = self._followers.changed(**arguments)
        if followers.average_period and self.use_ema:
            raise ValueError("SWA and `use_ema=True` would each choose the final weights. Use one.")

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        weights, backend = list(variables), self.backend
        backend.check_placement(weights)
        self._multipliers.check(weights)
        with backend.variable_scope(), keras_hooks.without_stock_accumulators(self):
            super().build(weights)
        keras_hooks.check_after_build(self, weights, self.plateaus)
        decays, averages = self._exclusions.build(weights), keras_hooks.moving_averages(self)
        rules = list(map(self._followers.around, self.rules_for(weights)))
        # Packed weights would have to share a rate.
        blocks = form_blocks(rules, weights, decays, backend, pack=not self._multipliers.are_on)
        self.state = State(self, weights, blocks, averages, self._factory, self._window() > 1)
        self._multipliers.build(weights)
        if Evaluation.is_needed(blocks) and not self.use_ema:
            self._evaluation = Evaluation(self, self.state, self.hyperparameters, backend)
        with backend.variable_scope():
            self.archive.attach(self.state, self._evaluation)
            if self._offer_to_checkpoints("slots", self.archive.slot_entries):
                self.use_training_weights()  # `fit` builds after its last chance to ask for them.

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        self.apply_if(None, grads, trainable_variables)

    def apply_if(
        self, go: Tensor | None, grads: Sequence[Tensor], weights: Sequence[Variable] | None
    ) -> None:
        """`apply`, but where `go` is a false tensor it changes nothing."""
        try:
            self.backend.call_untouched(functools.partial(self._apply, go, grads, weights))
        except Exception:
            keras_hooks.keep_model_usable()
            raise

    def _apply(
        self, go: Tensor | None, grads: Sequence[Tensor], weights: Sequence[Variable] | None
    ) -> None:
        if len(grads) == 0:
            return
        self.check_horizon()
        if weights is not None:
            self.build(weights)
            indices = keras_hooks.weight_indices(self, list(weights))
        elif self.built:
            indices = list(range(len(self.state.weights)))
        else:
            raise ValueError("Pass `trainable_variables`, or call `optimizer.build` first.")
        gradients = check_gradients(self.state, self.backend, grads, indices)
        if go is not None and self.backend.branches_on_host:
            if not go:
                return
            go = None
        self._updater.step(gradients, go, self.jit_compile, tuple(self._options().values()))

    def check_horizon(self) -> None:
        if not self.clock.has_horizon and (names := self.hyperparameters.needing_horizon):
            raise ValueError(
                f"{type(self).__name__} needs the length of the run to schedule `{names[0]}`. "
                "Either pass `callbacks=[keras_demon.FitHorizon()]` to `fit`, or construct the "
                "optimizer with `total_steps=epochs * steps_per_epoch`."
            )

    @property
    def evaluates_apart(self) -> bool:
        """Whether it is built, and evaluates other weights than it trains."""
        return self._evaluation is not None

    def use_evaluation_weights(self) -> bool:
        """Put the rule's evaluation weights in the model. Returns whether that changed it."""
        return bool(self._evaluation and self.backend.call_untouched(self._evaluation.swap_in))

    def use_training_weights(self) -> None:
        """Undo `use_evaluation_weights` or `finalize_variable_values`, as `fit` does by itself."""
        if self._evaluation:
            self.backend.call_untouched(self._evaluation.swap_out)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.use_evaluation_weights()
        if not self.use_ema:
            return
        if self.backend.is_concrete(self.clock.calls.value) and not self.clock.calls.numpy():
            return  # Before the first step the averages are zeros, and would wipe the weights.
        super().finalize_variable_values(var_list)
        # On JAX each weight now shares its average's buffer, which the next `fit` would free twice.
        for average in self.state.averages:
            if average is not None:
                average.assign(ops.copy(average.value))

    def _window(self) -> int:
        return self.gradient_accumulation_steps or 1

    def _missing_slots(self) -> set[str]:
        return self.state.missing_slots() if self.built else set()

    def _options(self) -> dict[str, Any]:
        """The arguments that are fixed in a compiled program."""
        fixed = {name: getattr(self, name) for name in (*self.options, *Options._fields)}
        return fixed | self._followers.get_config()

    def _plan(self) -> Plan:
        shared = Options(*(getattr(self, name) for name in Options._fields))
        return Plan(self, self.state, self.hyperparameters, self._multipliers, shared)

    # Reading and changing a run.

    @property
    def total_steps(self) -> int | None:
        """The horizon, in calls of `apply`."""
        return int(self.clock.horizon.numpy()) or None

    @total_steps.setter
    def total_steps(self, total_steps: int) -> None:
        self.clock.given_horizon = check_count("total_steps", total_steps)
        self.clock.set_horizon(total_steps)

    @property
    def needs_horizon(self) -> bool:
        """Whether any of its schedules stretches over the horizon."""
        return bool(self.hyperparameters.needing_horizon)

    def forget_horizon(self) -> None:
        """Drop a given `total_steps`, so that `FitHorizon` may set another."""
        self.clock.given_horizon = None

    def set_rate_multipliers(self, rate_multipliers: Given) -> None:
        """As the constructor's argument. It takes effect at once, in compiled programs too."""
        self._multipliers.set(rate_multipliers)
        self.hyperparameters.constructed.setdefault(
            "rate_multipliers", self._multipliers.describe()
        )

    def rate_multiplier_of(self, weight: Variable) -> float:
        index, values = self._index_of(weight), self._multipliers.values()
        return values[index] if values else 1.0

    def current_values(self) -> dict[str, float]:
        """The learning rate, the momentum and whatever else is scheduled, for the next step."""
        values: dict[str, float] = {}
        for name, binding in self.hyperparameters.items():
            if binding.is_scheduled or name in ("learning_rate", self.momentum_name):
                value = self.hyperparameters.value(name)
                if isinstance(value, tuple):
                    values |= {f"{name}_{i}": part for i, part in enumerate(value)}
                else:
                    values[name] = float(str(ops.convert_to_numpy(value)))
        return values

    def preview(self, total_steps: int | None = None) -> dict[str, np.ndarray]:
        """Each hyperparameter's value at each step of a run, without training."""
        steps = check_count("total_steps", total_steps or self.total_steps)
        return self.hyperparameters.preview(steps)

    def slots_of(self, weight: Variable) -> dict[str, np.ndarray]:
        """What the optimizer holds for `weight`, unpacked."""
        index = self._index_of(weight)
        slots = self.state.slots_of(index, ops.convert_to_tensor(weight))
        return self.archive.slots_of(index) | {n: ops.convert_to_numpy(x) for n, x in slots.items()}

    def _index_of(self, weight: Variable) -> int:
        if not self.built:
            raise ValueError("Call `optimizer.build(model.trainable_variables)` first.")
        return keras_hooks.weight_indices(self, [weight])[0]

    # Running many trials on one compiled program.

    def signature(self) -> tuple[Any, ...]:
        """Equal for optimizers that differ only in run-time values."""
        forms = sorted((name, form_of(x.source)) for name, x in self.hyperparameters.items())
        slots = {n: [getattr(x, "__qualname__", x) for x in s] for n, s in slots_of(self).items()}
        spare = sorted(self.state.spare_slots()) if self.built else []
        fixed = self._options(), slots, spare, self._exclusions.describe(), self._multipliers.are_on
        return type(self), self.jit_compile, repr(fixed), *forms

    def take_hyperparameters(self, other: "Optimizer") -> None:
        """Take the values, multipliers and horizon of an optimizer with the same `signature`."""
        if other.signature() != self.signature():
            raise ValueError(f"Signatures differ: {other.signature()} and {self.signature()}")
        self._multipliers.take(other._multipliers)
        for name, binding in other.hyperparameters.items():
            self.hyperparameters.assign(name, binding.current_source())
        self.hyperparameters.rate_scale = other.hyperparameters.rate_scale
        self.clock.given_horizon = other.clock.given_horizon
        self.clock.set_horizon(other.total_steps)
        self.archive.continue_run(other.archive.identity(as_constructed=True))

    def reset(self) -> None:
        """Be as a new optimizer, with the hyperparameters and `total_steps` as they are now."""
        self.clock.reset()
        self.archive.drop_waiting_slots()
        self.plateaus.assign(np.zeros(tuple(self.plateaus.shape), "float32"))
        if self.built:
            self.state.reset()

    # Saving.

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"name": self.name, "total_steps": self.clock.given_horizon}
        config |= {"jit_compile": self.jit_compile, **self._options()}
        config |= dict.fromkeys(("weight_decay", *CLIPPING))
        for name, binding in self.hyperparameters.items():
            config[name] = keras.saving.serialize_keras_object(binding.current_source())
        if self.hyperparameters.rate_scale != 1:
            config["rate_scale"] = self.hyperparameters.rate_scale
        return config | self._exclusions.get_config() | self._multipliers.get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        given = {
            key: keras.saving.deserialize_keras_object(value, custom_objects)
            if isinstance(value, dict | list)
            else value
            for key, value in config.items()
        }
        names, mask = (given.pop(key, []) for key in ("undecayed_names", "undecayed_mask"))
        multipliers = given.pop("multiplier_list", None)
        optimizer = cls(**given)
        optimizer.exclude_from_weight_decay(var_names=names)
        optimizer._exclusions.mask = list(map(bool, mask))
        optimizer._multipliers.recall(multipliers)
        optimizer.archive.is_reloaded = True
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        self.archive.save(store)

    def load_own_variables(self, store: Any) -> None:
        with self.backend.variable_scope():
            self.archive.load(store, self.name)

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self.clock.notice_horizon()

    def _describe(self) -> dict[str, str]:
        fixed = {name: getattr(self, name) for name in self.options} | self._followers.get_config()
        return {name: repr(x) for name, x in fixed.items()} | {"class": type(self).__name__}

    def _offer_to_checkpoints(self, part: str, entries: Callable[[], list[Entry]]) -> bool:
        # The slots are a part of their own, so that a restore can wait for `build` to make them.
        return self.backend.offer_to_checkpoints(
            self, part, lambda: read(entries()), lambda saved: self.archive.write(entries(), saved)
        )
