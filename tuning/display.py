"""What the command line shows."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tuning import results

# No markup: users' text stays text.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def warn(text: str) -> None:
    """For what must be seen even where progress is not shown."""
    print(text, file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    shown = Table(*header, box=None, pad_edge=False)
    shown.columns[0].no_wrap = True
    for row in rows:
        shown.add_row(*map(results.show, row))
    # In a pipe, a row stays on one line.
    wide = None if console.is_terminal else 1000
    Console(markup=False, highlight=False, emoji=False, width=wide).print(shown)


def progress(wanted: bool = True) -> Progress:
    """A bar with the time left. Off a terminal there is none, and the printed lines remain."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        *Progress.get_default_columns()[1:],
        TimeElapsedColumn(),
        console=console,
        transient=True,
        speed_estimate_period=3600,
        disable=not (wanted and console.is_terminal),
    )


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={results.show(value)}" for key, value in values.items())


def scores(values: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in values.items() if value is not None)


def outcome(run: results.Run) -> str:
    if run.status == results.DIVERGED:
        return f"diverged by step {run.steps}"
    return scores({"validation": run.validation, "test": run.test})
