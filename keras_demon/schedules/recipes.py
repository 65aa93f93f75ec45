"""Well-known schedules, put together from the pieces, and their look-up by name."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from keras_demon.checks import FINITE, POSITIVE, canonical_name, suggestion
from keras_demon.schedules.combinators import Join, Repeat, Staircase
from keras_demon.schedules.decays import REX, Cosine, Demon, Exponential, Linear
from keras_demon.schedules.formulas import EffectiveRate
from keras_demon.schedules.schedule import Part, Schedule


def step_decay(initial: float, at: Sequence[float] = (0.5, 0.75), factor: float = 0.1) -> Schedule:
    """Multiply by `factor` at each of the shares `at` of the run.

    >>> keras_demon.schedules.step_decay(100).values(4)
    array([100., 100.,  10.,   1.], dtype=float32)
    """
    return Join([initial * factor**drops for drops in range(len(at) + 1)], at)


def smooth_decay(initial: float, factor: float = 0.01, stairs: int = 10) -> Schedule:
    """Fall geometrically, in equal `stairs`, to reach `factor * initial` at the horizon.

    >>> keras_demon.schedules.smooth_decay(1.0, stairs=2).values(4).round(2)
    array([1. , 1. , 0.1, 0.1], dtype=float32)
    """
    return Staircase(Exponential(initial, initial * factor), stairs)


def fixed_decay(initial: float, every: float, factor: float) -> Schedule:
    """Wilson et al.'s fixed decay: multiply by `factor` after `every` share of the run.

    >>> keras_demon.schedules.fixed_decay(4, every=2 / 5, factor=0.5).values(5)
    array([4., 4., 2., 2., 1.], dtype=float32)
    """
    return Repeat(initial, 1 / POSITIVE.check("every", every), factor)


def one_cycle(peak: float, low: float | None = None) -> Schedule:
    """A straight line up from `low` (by default a tenth of `peak`), and one back down.

    >>> keras_demon.schedules.one_cycle(10).values(4)
    array([ 1. ,  5.5, 10. ,  5.5], dtype=float32)
    """
    return _there_and_back(peak / 10 if low is None else low, peak)


def one_cycle_momentum(high: float = 0.95, low: float = 0.85) -> Schedule:
    """The mirror image of `one_cycle`: down from `high` to `low`, and back up.

    >>> keras_demon.schedules.one_cycle_momentum().values(4).round(2)
    array([0.95, 0.9 , 0.85, 0.9 ], dtype=float32)
    """
    return _there_and_back(high, low)


def warmup(peak: float, share: float = 0.05, then: Part | None = None) -> Schedule:
    """A straight line from 0 to `peak` over a `share` of the run, `then` any other schedule.

    >>> from keras_demon.schedules import Linear, warmup
    >>> warmup(1.0, 0.5, then=Linear(1.0)).values(4)
    array([0. , 0.5, 1. , 0.5], dtype=float32)
    """
    return Join([Linear(0, peak), peak if then is None else then], [share])


def warmup_stable_decay(
    peak: float, warmup: float = 0.05, decay: float = 0.2, final: float = 0.0
) -> Schedule:
    """A straight line up, a plateau, and a straight line down over the last share `decay`.

    >>> keras_demon.schedules.warmup_stable_decay(1.0, 0.2, 0.4).values(5).round(2)
    array([0. , 1. , 1. , 1. , 0.5], dtype=float32)
    """
    return Join([Linear(0, peak), peak, Linear(peak, final)], [warmup, 1 - decay])


def _there_and_back(start: float, middle: float) -> Schedule:
    return Join([Linear(start, middle), Linear(middle, start)], [0.5])


def _exponential(
    initial: float, final: float | None = None, factor: float = 0.01, delay: float = 0.0
) -> Schedule:
    return Exponential(initial, initial * factor if final is None else final, delay)


def _effective_rate(
    rate: float, momentum: float = 0.9, final: float = 0.0, delay: float = 0.0
) -> Schedule:
    return EffectiveRate(rate, Demon(momentum, final, delay))


_BY_NAME: dict[str, Callable[..., Part]] = {
    "constant": lambda value: FINITE.check("value", value),
    "demon": Demon,
    "linear": Linear,
    "cosine": Cosine,
    "rex": REX,
    "exponential": _exponential,
    "step": step_decay,
    "smooth": smooth_decay,
    "fixed-decay": fixed_decay,
    "onecycle": one_cycle,
    "onecycle-momentum": one_cycle_momentum,
    "elr": _effective_rate,
    "warmup": warmup,
    "warmup-stable-decay": warmup_stable_decay,
    # Table 18 of the Demon paper; its other two are `linear` and `demon` with a delay of 0.75.
    "cycle-1": lambda peak: _there_and_back(0, peak),
    "cycle-2": lambda peak: Repeat(_there_and_back(0, peak), 2),
    "restart-2": lambda initial: Repeat(Demon(initial), 2),
    "restart-4": lambda initial: Repeat(Demon(initial), 4),
    "step-50-75": lambda initial: Join([initial, 0.7, 0.3], [0.5, 0.75]),
    "step-75-90": lambda initial: Join([initial, 0.4, 0.1], [0.75, 0.9]),
    "step-85-95": lambda initial: Join([initial, 0.3, 0.1], [0.85, 0.95]),
}


def names() -> list[str]:
    """The names that `get` knows."""
    return list(_BY_NAME)


def get(name: str, value: float, **options: Any) -> Part:
    """The schedule called `name` that starts at `value`, or peaks there if it rises first.

    >>> keras_demon.schedules.get("demon", 0.95, delay=0.75)
    Demon(initial=0.95, final=0.0, delay=0.75)
    """
    make = _BY_NAME[canonical_name("schedule", name, _BY_NAME)]
    parameters = dict(list(inspect.signature(make).parameters.items())[1:])
    for key in options.keys() - parameters.keys():
        hint = suggestion(key, parameters) if parameters else "It takes none."
        raise ValueError(f"Schedule {name!r} has no option {key}={options[key]!r}. {hint}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options:
            raise ValueError(f"Schedule {name!r} needs the option `{key}`.")
    return make(value, **options)
