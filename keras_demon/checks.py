"""Argument checks whose errors quote the bad value."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MAX_STEPS = 2**31 - 1  # JAX counts steps in 32 bits.


@dataclass(frozen=True)
class Interval:
    """The values that an argument may take; `ends` is "[]", "[)", "(]" or "()"."""

    low: float
    high: float
    ends: str

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"

    def check(self, name: str, value: Any) -> float:
        number = as_number(name, value)
        above = number >= self.low if self.ends[0] == "[" else number > self.low
        below = number <= self.high if self.ends[1] == "]" else number < self.high
        if not (above and below):
            raise ValueError(f"`{name}` must be in {self}. Received: {name}={value}")
        return number


FINITE = Interval(-math.inf, math.inf, "()")
POSITIVE = Interval(0, math.inf, "()")
NON_NEGATIVE = Interval(0, math.inf, "[)")
MOMENTUM = Interval(-1, 1, "()")
BELOW_ONE = Interval(0, 1, "[)")
UNIT = Interval(0, 1, "[]")


def as_number(name: str, value: Any) -> float:
    """A Python or NumPy number, or a scalar tensor, as a float."""
    is_scalar = isinstance(value, numbers.Real) or tuple(getattr(value, "shape", [1])) == ()
    if not is_scalar or isinstance(value, bool | str):
        raise ValueError(f"`{name}` must be a number. Received: {name}={value!r}")
    return float(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    number = as_number(name, value)
    if not (minimum <= number <= MAX_STEPS and number.is_integer()):
        raise ValueError(
            f"`{name}` must be a whole number from {minimum} to {MAX_STEPS}. "
            f"Received: {name}={value}"
        )
    return int(number)


def check_choice(name: str, value: Any, choices: tuple[Any, ...] = (True, False)) -> Any:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")
    return choices[choices.index(value)]


def check_pattern(name: str, pattern: Any) -> str:
    try:
        return re.compile(pattern + "").pattern
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`{name}` takes regular expressions, and {pattern!r} is none: {error}."
        ) from None


def suggestion(typo: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(typo, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def canonical_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` spells, whatever its letter case, hyphens and underscores."""

    def squeeze(text: str) -> str:
        return text.strip().lower().replace("-", "").replace("_", "")

    by_spelling = {squeeze(candidate): candidate for candidate in known}
    if squeeze(name) not in by_spelling:
        raise ValueError(
            f"Unknown {kind} {name!r}. {suggestion(name.lower(), by_spelling.values())}"
        )
    return by_spelling[squeeze(name)]
