"""Who won each problem and budget, and whether the lead is more than noise."""

import statistics
from dataclasses import dataclass
from typing import Any

import pandas as pd
from scipy import stats

from tuning.reproduction import cells as published
from tuning.results import Results, methods, show, winners

SIGNIFICANCE = 0.05


def differ(a: tuple[float, float, int], b: tuple[float, float, int]) -> bool:
    """Welch's t-test, on the mean, standard deviation and count of each."""
    if a[1] == b[1] == 0:
        return a[0] != b[0]
    return bool(stats.ttest_ind_from_stats(*a, *b, equal_var=False).pvalue < SIGNIFICANCE)


@dataclass(frozen=True)
class Entry(methods.Entry):
    """`detail` tells it from other entries of its method."""

    detail: str = ""

    @property
    def title(self) -> str:
        return f"{self.method.title} ({self.detail})" if self.detail else self.method.title

    def score(self, split: str) -> tuple[float, float, int]:
        """The best configuration's mean, its standard deviation (0 for one seed), and the seeds."""
        scores = [getattr(run, split) for run in self.best.runs]
        spread = statistics.stdev(scores) if len(scores) > 1 else 0.0
        return statistics.fmean(scores), spread, len(scores)


@dataclass(frozen=True)
class Contest:
    """The methods that ran on one problem for one budget, best first by `split`."""

    title: str
    split: str
    entries: list[Entry]

    def verdict(self, entry: Entry) -> str:
        if entry.best.diverged:
            return "diverged"
        if entry is self.entries[0]:
            return "best"
        own, leader = entry.score(self.split), self.entries[0].score(self.split)
        if min(own[2], leader[2]) < 2:
            return "too few seeds to tell"
        return "behind" if differ(own, leader) else "tied within noise"

    def table(self) -> pd.DataFrame:
        rows = []
        for entry in self.entries:
            first = entry.best.runs[0]
            row: dict[str, Any] = {"method": entry.title}
            for split in ("validation", "test"):
                if entry.best.mean(split) is not None:
                    row[split], spread, seeds = entry.score(split)
                    row[f"{split} sd"] = spread if seeds > 1 else None
            if cell := published.beside(first):
                row |= {"published": cell.mean, "published sd": cell.std, "source": cell.source}
            row |= {"seeds": len(entry.best.runs), "configurations": len(entry.configurations)}
            rows.append(row | {"verdict": self.verdict(entry)})
        scores = [f"{x}{sd}" for x in ("validation", "test", "published") for sd in ("", " sd")]
        order = ["method", *scores, "source", "seeds", "configurations", "verdict"]
        return pd.DataFrame(rows, columns=order).dropna(axis="columns", how="all")


def contests(results: Results) -> list[Contest]:
    grouped = methods.contests(results)
    return [_rank(title, [x for each in grouped[title] for x in _rows(each)]) for title in grouped]


def _rows(entry: methods.Entry) -> list[Entry]:
    """Test data never selects: with no validation scores, each configuration has a row."""
    configurations = entry.configurations
    if len(configurations) == 1 or entry.best.diverged or entry.best.mean("validation") is not None:
        return [Entry(entry.method, configurations)]
    keys = winners.varied(configurations)
    details = [", ".join(f"{k}={show(x.settings.get(k))}" for k in keys) for x in configurations]
    return [
        Entry(entry.method, [each], detail or f"data {each.runs[0].inputs[:6]}")
        for each, detail in zip(configurations, details, strict=True)
    ]


def _rank(title: str, entries: list[Entry]) -> Contest:
    finished = [entry for entry in entries if not entry.best.diverged]
    split = "test" if all(x.best.mean("test") is not None for x in finished) else "validation"
    finished.sort(key=lambda x: x.score(split)[0], reverse=entries[0].best.runs[0].maximize)
    return Contest(title, split, finished + [entry for entry in entries if entry.best.diverged])
