"""Side-by-side timing, and the tables that benchmarks print."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table


class Timing(NamedTuple):
    first: float  # Seconds for the first call, which builds, traces and compiles.
    later: float  # Median seconds for a later call.


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 8, turn: float = 0.05
) -> dict[str, Timing]:
    """Time the contenders in short alternating turns, so that drift hits them all alike."""
    first = {name: seconds(action) for name, action in contenders.items()}
    later: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, action in contenders.items():
            end = time.perf_counter() + turn
            later[name].append(seconds(action))
            while time.perf_counter() < end:
                later[name].append(seconds(action))
    return {name: Timing(first[name], statistics.median(later[name])) for name in contenders}


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=200).print(title, table)
