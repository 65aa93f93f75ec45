"""The base class: everything about an optimizer except its equations."""

import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, ClassVar, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_demon import backends
from keras_demon.backends.base import Shape
from keras_demon.checks import NON_NEGATIVE, POSITIVE, UNIT, check_choice, check_count, suggestion
from keras_demon.hooks import keras_hooks
from keras_demon.hyperparameters.clock import Clock
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.hyperparameters.values import Settings
from keras_demon.saving import archive, arguments
from keras_demon.tensors import Tensor, Variable
from keras_demon.update.clipping import CLIPPING
from keras_demon.update.gradients import check_gradients
from keras_demon.update.state import State
from keras_demon.update.step import Step

Slots: TypeAlias = dict[str, Tensor]
Values: TypeAlias = Any  # This step's hyperparameters as attributes, and `step`, counted from 1.


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer whose hyperparameters take schedules, and whose update is compiled.

    A subclass declares its `Hyperparameter`s, and writes `slots` and `rule`. Every keras-demon
    optimizer takes the arguments of `keras.optimizers.Optimizer`, and also:

    Args:
        total_steps: The horizon that schedules stretch over, in calls of `apply`. Leave it out
            if `FitHorizon` sets it.
        jit_compile: Whether to compile the update. "auto" means XLA on TensorFlow (wherever Keras
            allows it) and on JAX, and no compiler on torch, where True means `torch.compile`.
        scale_weight_decay: True, as in Keras, shrinks weights by `learning_rate * weight_decay`
            each step. False, as in tensorflow-addons, shrinks them by `weight_decay`.
    """

    learning_rate = Hyperparameter(NON_NEGATIVE)
    weight_decay = Hyperparameter(NON_NEGATIVE, optional=True)
    clipnorm = Hyperparameter(POSITIVE, optional=True)
    clipvalue = Hyperparameter(POSITIVE, optional=True)
    global_clipnorm = Hyperparameter(POSITIVE, optional=True)
    ema_momentum = Hyperparameter(UNIT)

    momentum_name: ClassVar[str | None] = None
    options: ClassVar[tuple[str, ...]] = ()  # The rule's arguments that are fixed in its program.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # Other frameworks' defaults, for `get`.

    def __init__(
        self,
        learning_rate: Any,
        *,
        total_steps: int | None = None,
        jit_compile: bool | str = "auto",
        weight_decay: Any = None,
        scale_weight_decay: bool = True,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        for key, value in unknown.items():
            raise ValueError(
                f"{type(self).__name__} has no argument {key}={value!r}. "
                + suggestion(key, arguments.names(type(self), Optimizer))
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
        self.exclude_from_weight_decay()  # Keras's record of them is then always there to read.
        self.backend = backends.current()
        self.clock = Clock(self)
        # A row each for DecayOnPlateau and DemonOnPlateau, so that every kind of save holds them.
        self.plateaus = self.new_variable("plateaus", np.zeros((2, 3)), "float32")
        self.settings = Settings(self)
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.ema_momentum = ema_momentum
        for key, limit in clipping.items():
            setattr(self, key, limit)
        if total_steps is not None:
            self.total_steps = total_steps
        self.settings.constructed["total_steps"] = repr(self.clock.given_horizon)
        self._is_reloaded = False
        self._undecayed_mask = np.zeros(0, bool)
        self._load_slots: Callable[[], None] | None = None
        self.backend.offer_to_checkpoints(self, "run")

    # What a rule defines.

    def slots(self) -> dict[str, float]:
        """The name and initial value of each tensor that the rule keeps per weight."""
        return {}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        """The new weight and slots. It must work element by element, as weights may be packed."""
        raise NotImplementedError

    def prepare(self, h: Values) -> None:
        """Add to `h` any scalars that `rule` would otherwise work out for every weight."""

    def statistics(self) -> dict[str, Any]:
        """The name and initial value of each array that the rule keeps for the whole model."""
        return {}

    def observe(self, old: Slots, gradients: list[Tensor], slots: list[Slots], h: Values) -> Slots:
        """The new statistics, from all gradients, before any weight moves. It may change `h`."""
        return {}

    def rests(self) -> bool:
        """Whether `rule` changes nothing where the gradient is 0, so that it can skip such rows."""
        return False

    def is_linear(self) -> bool:
        """Whether `rule` has no slots, and only adds a multiple of the gradient to the weight."""
        return False

    # Training.

    @property
    def observes(self) -> bool:
        return type(self).observe is not Optimizer.observe

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if self.built:  # Keras 3.15 would accept it, and the compiled update would not notice.
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        super().exclude_from_weight_decay(var_list, var_names)

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        self.backend.check_placement(list(variables))
        if len(self._undecayed_mask) == len(variables):
            self.exclude_from_weight_decay(list(compress(variables, self._undecayed_mask)))
        elif len(self._undecayed_mask):
            warnings.warn(
                "The trainable weights differ from the saved optimizer's, so those that it "
                "excluded from weight decay by `var_list` are no longer excluded.",
                stacklevel=2,
            )
        with self.backend.variable_scope(), keras_hooks.without_stock_accumulators(self):
            super().build(list(variables))
        keras_hooks.check_after_build(self, list(variables))
        self.state = State(self)
        self.backend.offer_to_checkpoints(self, "slots")
        self._finish_loading()

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        try:
            self.backend.call_untouched(functools.partial(self._apply, grads, trainable_variables))
        except Exception:
            keras_hooks.keep_model_usable()
            raise

    def _apply(self, grads: Sequence[Tensor], weights: Sequence[Variable] | None) -> None:
        if len(grads) == 0:
            return
        if not self.clock.has_horizon and (names := self.settings.needing_horizon):
            raise ValueError(
                f"{type(self).__name__} needs the length of the run to schedule `{names[0]}`. "
                "Either pass `callbacks=[keras_demon.FitHorizon()]` to `fit`, or construct the "
                "optimizer with `total_steps=epochs * steps_per_epoch`."
            )
        if weights is not None:
            self.build(weights)
            indices = keras_hooks.weight_indices(self, list(weights))
        elif self.built:
            indices = list(range(len(self.state.weights)))
        else:
            raise ValueError("Pass `trainable_variables`, or call `optimizer.build` first.")
        gradients = check_gradients(self.state, self.backend, grads, indices)
        given, self.clock.is_fresh = tuple(gradients), False
        self.backend.run(
            self,
            (given, self.jit_compile, *arguments.options(self).values()),
            functools.partial(Step, self, given),
            list(gradients.values()),
            self.settings.foreign_values(),
        )
        # Constraints are user code: they may read anything, so they stay outside the program.
        updated = map(self.state.weights.__getitem__, given)
        if constrained := [weight for weight in updated if weight.constraint is not None]:
            self.backend.constrain(constrained)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        calls = self.clock.calls
        if not self.use_ema or (self.backend.is_concrete(calls.value) and not calls.numpy()):
            return  # Before the first step the averages are zeros, and would wipe the weights.
        super().finalize_variable_values(var_list)
        # On JAX each weight now shares its average's buffer, which the next `fit` would free twice.
        for average in self.state.averages:
            if average is not None:
                average.assign(ops.copy(average.value))

    def new_variable(
        self,
        name: str,
        value: Any,
        dtype: str,
        shape: Shape | None = None,
        beside: Variable = None,
        per_replica: bool = False,
    ) -> Variable:
        """A variable that holds `value`, placed and sharded like the weight `beside`.

        Each replica has its own value of a `per_replica` variable, and a save holds their sum.
        """
        shape = np.shape(value) if shape is None else shape

        def initial(shape: Shape, dtype: str) -> Tensor:
            return ops.convert_to_tensor(np.full(shape, value, dtype), dtype)

        with self.backend.variable_scope(beside), keras.name_scope(self.name, caller=self):
            variable = keras.Variable(
                initial if np.any(value) else "zeros",
                shape,
                dtype,
                trainable=False,
                autocast=False,
                aggregation="sum" if per_replica else "only_first_replica",
                synchronization="on_read" if per_replica else "auto",
                name=name,
                layout=None if beside is None else keras_hooks.layout(beside),
            )
        keras_hooks.track(self, variable)
        return variable

    # Reading and changing a run.

    @property
    def total_steps(self) -> int | None:
        """The horizon, in calls of `apply`."""
        return int(self.clock.horizon.numpy()) or None

    @total_steps.setter
    def total_steps(self, total_steps: int) -> None:
        self.clock.set_horizon(total_steps)
        self.clock.given_horizon = int(total_steps)

    @property
    def needs_horizon(self) -> bool:
        """Whether any of its schedules stretches over the horizon."""
        return bool(self.settings.needing_horizon)

    def forget_horizon(self) -> None:
        """Drop a given `total_steps`, so that `FitHorizon` may set another."""
        self.clock.given_horizon = None

    def current_values(self) -> dict[str, float]:
        """The learning rate, the momentum and whatever else is scheduled, for the next step."""
        values: dict[str, float] = {}
        for name, setting in self.settings.items():
            if setting.is_scheduled or name in ("learning_rate", self.momentum_name):
                value = getattr(self, name)
                if isinstance(value, tuple):
                    values |= {f"{name}_{i}": part for i, part in enumerate(value)}
                else:
                    values[name] = float(str(ops.convert_to_numpy(value)))
        return values

    def preview(self, total_steps: int | None = None) -> dict[str, np.ndarray]:
        """Each hyperparameter's value at each step of a run, without training."""
        return self.settings.preview(check_count("total_steps", total_steps or self.total_steps))

    def slots_of(self, weight: Variable) -> dict[str, np.ndarray]:
        """What the optimizer holds for `weight`, in that weight's shape."""
        return archive.slots_of(self, *keras_hooks.weight_indices(self, [weight]))

    # Running many trials on one compiled program.

    def signature(self) -> tuple[Any, ...]:
        """Equal for optimizers that differ only in run-time values."""
        return arguments.signature(self)

    def take_hyperparameters(self, other: "Optimizer") -> None:
        """Take the values and horizon of an optimizer with the same `signature`."""
        if other.signature() != self.signature():
            raise ValueError(f"Signatures differ: {other.signature()} and {self.signature()}")
        for name, setting in other.settings.items():
            setattr(self, name, setting.current_source())
        if other.total_steps:
            self.total_steps = other.total_steps
        arguments.continue_run(self, arguments.identity(other, as_constructed=True))

    @property
    def state_variables(self) -> list[Variable]:
        """The step count and the slots: what training has built up, whatever the schedules."""
        return [self.clock.calls, *(self.state.variables if self.built else [])]

    def reset(self) -> None:
        """Go back to step 0, with the hyperparameters as they are now."""
        for variable in (self.clock.calls, self.clock.start, self.plateaus):
            variable.assign(np.zeros(tuple(variable.shape), variable.dtype))
        if self.built:
            self.state.reset()

    # Saving.

    def get_config(self) -> dict[str, Any]:
        return arguments.serialize(self)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        given = {
            key: keras.saving.deserialize_keras_object(value, custom_objects)
            if isinstance(value, dict | list)
            else value
            for key, value in config.items()
        }
        names, mask = (given.pop(key, []) for key in ("undecayed_names", "undecayed_mask"))
        optimizer = cls(**given)
        optimizer.exclude_from_weight_decay(var_names=names)
        optimizer._undecayed_mask = np.array(mask, bool)
        optimizer._is_reloaded = True
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        archive.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        self._load_slots = archive.load(self, store, self._is_reloaded)
        self._finish_loading()

    def _finish_loading(self) -> None:
        if self.built and self._load_slots:
            load_slots, self._load_slots = self._load_slots, None
            with self.backend.variable_scope():
                load_slots()

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self.clock.notice_horizon()

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return self.backend.checkpoint_parts()
        return super()._trackable_children(save_type, **kwargs)
