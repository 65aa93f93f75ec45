"""What a search's winner differs in, and whether the grid reached far enough to tell."""

from collections.abc import Collection, Sequence
from typing import Any

from tuning.results import Configuration


def varied(contest: Sequence[Configuration]) -> list[str]:
    """The settings in which its configurations differ."""
    first = contest[0].settings
    keys = dict.fromkeys(key for each in contest for key in each.settings)
    return [
        key for key in keys if any(each.settings.get(key) != first.get(key) for each in contest)
    ]


def edges(contest: Sequence[Configuration], closed: Collection[str] = ()) -> dict[str, str]:
    """{setting: "lowest" or "highest"} where the best value is at an end that could be extended.

    `closed` are the settings whose values have no order, or that the oracle extends by itself.
    """
    found = {}
    numbers = [_numbers(each.settings) for each in contest]
    for key, value in {} if contest[0].diverged else numbers[0].items():
        tried = {each[key] for each in numbers if key in each}
        is_end = len(tried) > 1 and value in (min(tried), max(tried))
        # Nothing lies below a rate of 0 or a count of 1, or above a share of 1 or a flag.
        is_limit = value == 0 or (value == 1 and (type(value) is int or _is_share(key, tried)))
        if is_end and not is_limit and key not in closed:
            found[key] = "lowest" if value == min(tried) else "highest"
    return found


def _is_share(key: str, tried: set[float]) -> bool:
    return max(tried) == 1 and key != "learning_rate"


def edge_warnings(contest: Sequence[Configuration], closed: Collection[str] = ()) -> list[str]:
    best = _numbers(contest[0].settings)
    return [
        f"The best {key}, {best[key]:g}, is the {end} tried: it is at the grid's edge. "
        "Extend the grid and search again; finished runs are kept."
        for key, end in edges(contest, closed).items()
    ]


def _numbers(settings: dict[str, Any]) -> dict[str, float]:
    flat = {key: value for key, value in settings.items() if key != "epochs"}
    for value in settings.values():
        if isinstance(value, dict):
            flat |= {f"{value['name']} {option}": each for option, each in value.items()}
    return {key: value for key, value in flat.items() if type(value) in (int, float)}
