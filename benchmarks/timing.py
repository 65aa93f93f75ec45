"""Side-by-side timing, and the tables that benchmarks print."""

import multiprocessing
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import pandas as pd

_TIE = 0.94  # Two copies of one optimizer can differ by this much.


class Timing(NamedTuple):
    first: float  # Seconds for the first call, which builds, traces and compiles.
    later: float  # Median seconds for a later call.


class Ratio(NamedTuple):
    """One cell of a table. Above 1, ours is the better."""

    table: str
    row: str
    column: str
    theirs: float
    ours: float
    unit: str = "s"

    def __str__(self) -> str:
        in_ms = self.unit == "s" and self.ours < 1
        size, unit = (1e3 * self.ours, "ms") if in_ms else (self.ours, self.unit)
        amount = f"{float(f'{size:.3g}'):g} {unit}"
        ratio = f"{self.theirs / self.ours:.{2 if self.theirs < 10 * self.ours else 0}f}"
        return f"{f'**{ratio}**' if float(ratio) < _TIE else ratio} ({amount})"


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


def in_new_process(function: str, *arguments: Any, **environment: str) -> list[Any]:
    """The items that "module:name" yields. Keras fixes its backend once in a process."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_collect, function, *arguments).result()


def _collect(function: str, *arguments: Any) -> list[Any]:
    return list(pkgutil.resolve_name(function)(*arguments))


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = pd.DataFrame(rows, columns=header).to_markdown(index=False, floatfmt=".2f")
    print(f"### {title}\n\n{table}\n", flush=True)


def print_ratios(ratios: Iterable[Ratio]) -> None:
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for ratio in ratios:
        tables.setdefault(ratio.table, {}).setdefault(ratio.row, {})[ratio.column] = str(ratio)
    for title, rows in tables.items():
        header = list(dict.fromkeys(column for row in rows.values() for column in row))
        cells = [[name, *(row.get(x, "") for x in header)] for name, row in rows.items()]
        print_table(title, ["", *header], cells)
