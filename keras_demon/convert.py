"""From a tuned stock optimizer to its Demon twin."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon import registry
from keras_demon.checks import MAX_STEPS, MOMENTUM, POSITIVE, check_choice
from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.hyperparameters.rate_scale import ScaledRate, scaled, tidy
from keras_demon.loss_scale import LossScaleOptimizer
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.demon import DemonOptimizer
from keras_demon.optimizers.demon_adam import DemonAdam
from keras_demon.optimizers.demon_sgd import DemonSGD


def from_keras(
    optimizer: KerasOptimizer,
    *,
    to: str | type[DemonOptimizer] | None = None,
    keep_decay: bool = True,
    **demon_arguments: Any,
) -> Any:
    """The Demon twin of a stock SGD, Adam or AdamW, with its state fresh.

    The twin starts with steps as long as the original's, and shrinks weights as fast: Adam's rate
    is multiplied by `1 - beta_1`, and its weight decay divided by that. A different initial
    momentum among `demon_arguments` is allowed for in the same way. Plain SGD has no momentum to
    decay, and gets 0.9. All other `demon_arguments` go to the twin as they are.

    The twin's attribute `learning_rate` stays on the original's scale, so a callback that sets
    Adam's rate has the effect that it had. `current_values` gives the rule's.

    Args:
        to: Any Demon optimizer, or its name. SGD's rate says nothing of Adam's, so to cross between
            their families, also give the `learning_rate` at the peak.
        keep_decay: False keeps a schedule's warm-up, and then holds the rate at its peak.

    >>> twin = keras_demon.from_keras(keras.optimizers.AdamW(1e-3, weight_decay=0.01), delay=0.75)
    >>> twin.current_values()["learning_rate"], twin.weight_decay
    (0.0001, 0.1)
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        twin = from_keras(
            optimizer.inner_optimizer, to=to, keep_decay=keep_decay, **demon_arguments
        )
        return LossScaleOptimizer(twin, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    is_stock = type(optimizer).__module__.startswith("keras.")
    if not (is_stock and isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.Adam)):
        raise ValueError(
            "`from_keras` takes an instance of keras.optimizers.SGD, Adam or AdamW. "
            f"Received: optimizer={optimizer!r}"
        )
    cls, rate = _target(optimizer, to), _rate_of(optimizer)
    config = keras_hooks.config_without_rate(optimizer)
    del config["name"]
    if isinstance(optimizer, cls.stock_twin):
        name = str(cls.momentum_name)
        old = config[name]
        config[name] = MOMENTUM.check(name, demon_arguments.get(name, old or 0.9))
        # A sum of gradients with momentum b is 1 / (1 - b) times their average, which Adam uses.
        is_sgd = isinstance(optimizer, keras.optimizers.SGD)
        factor = (1 - config[name]) / (1 - old if is_sgd else 1)
        known = cls.argument_names()  # An option that is on, and that it lacks, is refused.
        config = {key: x for key, x in config.items() if key in known or x is not False}
    else:
        factor = _peak_given(optimizer, cls, demon_arguments) / _peak(rate)[1]
        config = {key: x for key, x in config.items() if key in Optimizer.argument_names()}

    keeps = check_choice("keep_decay", keep_decay)
    config["learning_rate"] = scaled(rate, factor) if keeps else _warm_up(rate, factor)
    if config["weight_decay"] is not None:
        config["weight_decay"] = tidy(config["weight_decay"] / factor)
    config["rate_scale"] = tidy(factor)
    twin = cls(**(config | demon_arguments))
    keras_hooks.copy_decay_exclusions(optimizer, twin)
    return twin


def _target(optimizer: KerasOptimizer, to: Any) -> type[DemonOptimizer]:
    if to is None:
        return DemonSGD if isinstance(optimizer, keras.optimizers.SGD) else DemonAdam
    cls = registry.class_of(to) if isinstance(to, str) else to
    if not (isinstance(cls, type) and issubclass(cls, DemonOptimizer)):
        known = [x for x in registry.names() if issubclass(registry.class_of(x), DemonOptimizer)]
        raise ValueError(
            f"`to` must be a Demon optimizer or its name: {', '.join(known)}. Received: to={to!r}"
        )
    return cls


def _peak_given(optimizer: KerasOptimizer, cls: type, arguments: dict[str, Any]) -> float:
    if "learning_rate" not in arguments:
        raise ValueError(
            f"The rate of {type(optimizer).__name__} does not convert to that of {cls.__name__}. "
            "Give `from_keras` a `learning_rate` too."
        )
    return POSITIVE.check("learning_rate", arguments.pop("learning_rate"))


def _rate_of(optimizer: KerasOptimizer) -> Any:
    rate = keras_hooks.learning_rate_source(optimizer)
    return rate if callable(rate) else float(str(rate.numpy()))


def _warm_up(rate: Any, factor: float) -> Any:
    step, highest = _peak(rate)
    return ScaledRate(rate, factor, step) if step else scaled(highest, factor)


def _peak(rate: Any) -> tuple[int, float]:
    """The step at which a rate stops rising for the first time, and its value there."""
    if not callable(rate):
        return 0, rate
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        raise ValueError(
            "The learning rate is a function, so `from_keras` cannot tell where its peak is. Use "
            "a number or a `LearningRateSchedule`."
        )
    seen: dict[int, float] = {}

    def bracket(steps: np.ndarray) -> tuple[int, int, int]:
        """The best of `steps` before the first fall, between its neighbours."""
        best, ordered = 0, [int(step) for step in np.unique(steps.round())]
        for place, step in enumerate(ordered):
            if step not in seen:
                value = rate(ops.convert_to_tensor(step, "int32"))
                seen[step] = float(str(ops.convert_to_numpy(value)))
            if seen[step] < seen[ordered[best]]:
                break
            best = place if seen[step] > seen[ordered[best]] else best
        return ordered[max(best - 1, 0)], ordered[best], ordered[min(best + 1, len(ordered) - 1)]

    low, best, high = bracket(np.geomspace(1, MAX_STEPS // 2, 80) - 1)
    while max(best - low, high - best) > 1:
        low, best, high = bracket(np.append(np.linspace(low, high, 9), best))
    return best, seen[best]
