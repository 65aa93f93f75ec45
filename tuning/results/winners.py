"""What a search's winner differs in, and whether the grid reached far enough to tell."""

from collections.abc import Sequence
from typing import Any

from tuning.results import Configuration


def varied(contest: Sequence[Configuration]) -> list[str]:
    """The settings in which its configurations differ."""
    first = contest[0].settings
    keys = dict.fromkeys(key for each in contest for key in each.settings)
    return [
        key for key in keys if any(each.settings.get(key) != first.get(key) for each in contest)
    ]


def edges(contest: Sequence[Configuration]) -> dict[str, str]:
    """{setting: "lowest" or "highest"} where the best value is at an end of those tried."""
    found = {}
    numbers = [_numbers(each.settings) for each in contest]
    for key, value in {} if contest[0].diverged else numbers[0].items():
        tried = {each[key] for each in numbers if key in each}
        # Nothing lies below a delay, momentum or dropout rate of 0.
        if len(tried) > 1 and value != 0 and value in (min(tried), max(tried)):
            found[key] = "lowest" if value == min(tried) else "highest"
    return found


def edge_warnings(contest: Sequence[Configuration]) -> list[str]:
    best = _numbers(contest[0].settings)
    return [
        f"The best {key}, {best[key]:g}, is the {end} tried: it is at the grid's edge. "
        "Extend the grid and search again; finished runs are kept."
        for key, end in edges(contest).items()
    ]


def _numbers(settings: dict[str, Any]) -> dict[str, float]:
    flat = {key: value for key, value in settings.items() if key != "epochs"}
    for value in settings.values():
        if isinstance(value, dict):
            flat |= {f"{value['name']} {option}": each for option, each in value.items()}
    return {key: value for key, value in flat.items() if type(value) in (int, float)}
