"""The papers' best settings, read from best.toml."""

import functools
import tomllib
from pathlib import Path
from typing import Any


def best(problem: str, optimizer: str, epochs: int) -> dict[str, tuple[Any, str]]:
    """{key: (value, source)} at the nearest budget; empty where the papers give none."""
    tables = _tables()
    table = tables.get(problem, {})
    if optimizer not in table:
        return {}
    budgets = table["epochs"]
    budget = min(budgets, key=lambda published: abs(published - epochs))
    entry = {**tables[table["paper"]][optimizer], **table[optimizer]}
    source = entry.pop("source", table["source"])
    found = {}
    for key, value in entry.items():
        if isinstance(value, list) and key != "betas":
            found[key] = value[budgets.index(budget)], f"{source}, {budget} epochs"
        elif key == "l2":
            found[key] = value, "Demon, section A.2: the decay replaces the L2 term"
        elif key == "preset":
            found[key] = value, "Wilson, Table 3; the framework is our reading"
        elif key in ("delay", "schedule") and key not in table[optimizer]:
            found[key] = value, _SCHEDULE_SOURCES[table["paper"]][key]
        else:
            found[key] = value, source
    return found


_SCHEDULE_SOURCES = {
    "demon": {"delay": "Demon, section G", "schedule": "Demon, section A"},
    "wilson": {"schedule": "our reading of Wilson's dev decay"},
}


@functools.cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("best.toml").read_text(encoding="utf-8"))
