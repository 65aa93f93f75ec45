"""A run's settings: the keys of `--set` and of grid files, their checks and their defaults.

Checking imports no Keras, so that a mistake is answered at once. Tests hold the names of schedules
to those of `keras_demon`.
"""

import json
import math
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tuning.errors import UsageError, unknown
from tuning.settings import paper, problems

Settings = dict[str, Any]

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_COMMON = ("problem", "optimizer", "epochs", "batch_size", "learning_rate", "schedule")
_FOLLOWERS = ("sync_period", "slow_step_size", "start_averaging", "average_period")
_SHARED = ("weight_decay", "exclude_from_weight_decay", "l2", *CLIPPING, *_FOLLOWERS)

ARGUMENTS = Path(__file__).with_name("arguments.json")
# Each optimizer's own keys, with their defaults.
OPTIMIZERS: dict[str, dict[str, Any]] = json.loads(ARGUMENTS.read_text(encoding="utf-8"))
_DEFAULTS = {key: value for own in OPTIMIZERS.values() for key, value in own.items()}
# A stored run of these that names no rate had 1e-3, so today's default is written into settings.
NAMED_RATES = {"demon-soap": 3e-4, "demon-muon": 3e-4}
UNNAMED_RATE = 1e-3
ALIASES = {"beta_1": "momentum", "final_beta_1": "final_momentum"}

# Each schedule's options. `plateau` is a callback, and `every_epochs` is `every` in epochs.
SCHEDULES: dict[str, tuple[str, ...]] = {
    "constant": (),
    "plateau": ("factor", "patience"),
    **dict.fromkeys(("demon", "linear", "cosine", "rex"), ("final", "delay")),
    "exponential": ("final", "factor", "delay"),
    "step": ("at", "factor"),
    "smooth": ("factor", "stairs"),
    "fixed-decay": ("every", "every_epochs", "factor"),
    **dict.fromkeys(("onecycle", "onecycle-momentum"), ("low",)),
    "elr": ("momentum", "final", "delay"),
    "warmup": ("share",),
    "warmup-stable-decay": ("warmup", "decay", "final"),
    **dict.fromkeys(("cycle-1", "cycle-2", "restart-2", "restart-4"), ()),
    **dict.fromkeys(("step-50-75", "step-75-90", "step-85-95"), ()),
}

# Keys and options whose one value is itself a list.
LISTS = ("betas", "at")


def _number(test: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda v: type(v) in (int, float) and abs(v) < 1e300 and math.isfinite(v) and test(v)


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 10**9


_is_fraction = _number(lambda value: 0 <= value < 1)
_COUNTS: tuple[str, ...] = (
    "epochs",
    "batch_size",
    "patience",
    "every_epochs",
    "stairs",
    "sync_period",
)
_COUNTS += ("average_period", *(key for key, x in _DEFAULTS.items() if type(x) is int and x))
_FLAGS = ("l2", *(key for key, x in _DEFAULTS.items() if type(x) is bool))
_RANGES: list[tuple[tuple[str, ...], str, Callable[[Any], bool]]] = [
    (("stairs",), 'a whole number or "epochs"', lambda v: v == "epochs" or _is_count(v)),
    (_COUNTS, "a whole number, at least 1", _is_count),
    (("learning_rate", "factor", "every", *CLIPPING), "a number above 0", _number(lambda v: v > 0)),
    (
        ("momentum", "delay", "beta", "beta_2", "rho"),
        "a number from 0 up to, not including, 1",
        _is_fraction,
    ),
    (("final_momentum",), "a number between -1 and 1", _number(lambda v: -1 < v < 1)),
    (("final",), "a number", _number(lambda v: True)),
    (
        LISTS,
        "a list of numbers from 0 up to, not including, 1",
        lambda v: isinstance(v, list) and len(v) > 0 and all(map(_is_fraction, v)),
    ),
    (_FLAGS, "true or false", lambda v: isinstance(v, bool)),
    (("start_averaging",), "a whole number", lambda v: type(v) is int and v >= 0),
    (("problem", "optimizer", "preset"), "a name", lambda v: isinstance(v, str)),
    (("exclude_from_weight_decay",), 'a pattern, as "bias|gamma"', lambda v: isinstance(v, str)),
]
_ANY_OTHER = "a number, at least 0", _number(lambda value: value >= 0)
KEYS = tuple(dict.fromkeys([*_COMMON, *_SHARED, *_DEFAULTS]))


def spell(key: str, known: Iterable[str] = KEYS, kind: str = "key") -> str:
    """A key in its one spelling."""
    spelt = key.strip().lower().replace("-", "_")
    spelt = ALIASES.get(spelt, spelt)
    if spelt not in known:
        raise unknown(kind, key, known)
    return spelt


def check(key: str, value: Any) -> Any:
    """The value in its one form, so that equal settings have equal digests."""
    if key in ("schedule", "momentum_schedule"):
        return _check_schedule(key, value)
    wanted, test = next(((w, t) for keys, w, t in _RANGES if key in keys), _ANY_OTHER)
    if not test(value):
        raise UsageError(f"{key} must be {wanted}; got {value!r}.")
    if key == "optimizer":
        return _name("optimizer", value, OPTIMIZERS)
    if key == "preset":
        return _name("preset", value, ("torch", "tensorflow", "dynet"))
    if key in LISTS:
        return [float(each) for each in value]
    return (
        float(value) if type(value) is int and key not in (*_COUNTS, "start_averaging") else value
    )


def _name(kind: str, value: Any, known: Iterable[str]) -> str:
    name = str(value).strip().lower().replace("_", "-")
    if name not in known:
        raise unknown(kind, value, known)
    return name


def _check_schedule(key: str, value: Any) -> dict[str, Any]:
    table = value if isinstance(value, dict) else {"name": value}
    options = {option.lower(): each for option, each in table.items()}
    if "name" not in options:
        raise UsageError(f'{key} needs a name, as in {{ name = "step", factor = 0.1 }}.')
    name = _name(key, options.pop("name"), SCHEDULES)
    if name == "plateau" and key != "schedule":
        raise UsageError("Decay on plateau is for the learning rate, not for the momentum.")
    spelt = {spell(o, SCHEDULES[name], f"option of {name}"): each for o, each in options.items()}
    return {"name": name, **{option: check(option, spelt[option]) for option in sorted(spelt)}}


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where VALUE is TOML, a number as a shell user types it, or a bare word."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"Expected KEY=VALUE; got {text!r}.")
    if value.strip().lower() in ("true", "false"):
        value = value.lower()
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        try:
            return key, float(value)
        except ValueError:
            return key, value


def resolve(given: Settings) -> tuple[Settings, dict[str, str]]:
    """Complete checked settings from the paper and the problem. Also says where each came from."""
    problem, optimizer = problems.get(given["problem"]), given["optimizer"]
    allowed = (*_COMMON, *OPTIMIZERS[optimizer], *_SHARED)
    for key in given:
        if key not in allowed:
            raise UsageError(f"{optimizer} has no {key}. Its keys are: {', '.join(allowed[2:])}.")
    clipping = [key for key in CLIPPING if key in given]
    if len(clipping) > 1:
        raise UsageError(f"Set only one of {' and '.join(clipping)}.")
    found: dict[str, tuple[Any, str]] = {
        "epochs": (problem.epochs[0], "the problem's first budget"),
        "batch_size": (problem.batch_size, "the problem"),
        **({} if clipping else {k: (v, "the problem") for k, v in problem.clipping.items()}),
        **paper.best(given["problem"], optimizer, given.get("epochs", problem.epochs[0])),
        **{key: (value, "given") for key, value in given.items()},
    }
    if optimizer in NAMED_RATES:
        found.setdefault("learning_rate", (NAMED_RATES[optimizer], "the library's default"))
    if found.get("l2", [False])[0]:  # As the problem has it.
        del found["l2"]
    keys = [key for key in allowed if key in found]
    return {key: found[key][0] for key in keys}, {key: found[key][1] for key in keys}
