"""Who won each problem and budget, and whether the lead is more than noise."""

import functools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tuning.report import ties
from tuning.reproduction import cells, verdicts
from tuning.reproduction.verdicts import Sample
from tuning.results import Results, methods, winners
from tuning.results.methods import Entry

BEST, TIED, BEHIND = "best", "tied within noise", "behind"


def scores_of(entry: Entry, split: str) -> list[float]:
    """The best configuration's, in the order of their seeds."""
    runs = sorted(entry.best.runs, key=lambda run: (run.seed, run.fold or 0))
    return [getattr(run, split) for run in runs]


def rounded(mean: float, spread: float | None) -> str:
    """To the first digit of the noise, or to its second if the first is 1 or 2."""
    if spread is None or not spread > 0:
        return f"{mean:.4g}"
    decimals = max(-math.floor(math.log10(spread / 3)), 0)
    return f"{mean:.{decimals}f} ± {spread:.{decimals}f}"


@dataclass(frozen=True)
class Contest:
    """The methods that ran on one problem for one budget, best first by `split`."""

    title: str
    split: str
    entries: list[Entry]
    results: Results

    @property
    def is_comparison(self) -> bool:
        return any(entry.best.runs[0].method for entry in self.entries)

    @functools.cached_property
    def paired(self) -> dict[methods.Method, bool]:
        """Of the methods that have run on the leader's fresh seeds, whether each is behind."""

        def seeds(entry: Entry) -> set[int]:
            return {run.seed for run in entry.best.runs if run.fresh_seed}

        wanted = seeds(self.entries[0])
        alike = [x for x in self.entries if seeds(x) == wanted and not x.best.diverged]
        if len(wanted) < 2 or not alike:
            return {}
        behind = ties.behind([scores_of(entry, self.split) for entry in alike])
        return dict(zip((entry.method for entry in alike), behind, strict=True))

    def verdict(self, entry: Entry) -> str:
        if entry.best.diverged:
            return "diverged"
        if entry is self.entries[0]:
            return BEST
        if entry.method in self.paired:
            return BEHIND if self.paired[entry.method] else TIED
        own, leader = (Sample.of(scores_of(x, self.split)) for x in (entry, self.entries[0]))
        if own is None or leader is None or self.is_comparison:
            return "too few seeds to tell"
        return BEHIND if verdicts.sign(own, leader) else TIED

    def sentence(self) -> str:
        leader, *others = self.entries
        if leader.best.diverged:
            return "Every run diverged."
        metric = leader.best.runs[0].metric
        score = f"{metric} {rounded(*self._score(leader, self.split))}"
        by_verdict: dict[str, list[str]] = {}
        for entry in others:
            by_verdict.setdefault(self.verdict(entry), []).append(entry.method.title)
        clauses = {
            TIED: "tied with it within noise",
            BEHIND: "behind",
            "too few seeds to tell": "too few seeds to tell",
            "diverged": "diverged",
        }
        is_clear = by_verdict.keys() <= {BEHIND, "diverged"}
        opening = "The best is" if is_clear else "The best mean is that of"
        parts = [f"{opening} {leader.method.title}, with {score}"]
        for verdict, clause in clauses.items():
            if names := by_verdict.get(verdict):
                listed = "; ".join(names) if len(names) <= 4 else f"{len(names)} methods"
                parts.append(f"{clause.capitalize()}: {listed}")
        return ". ".join(parts) + "."

    def table(self) -> pd.DataFrame:
        rows = []
        for entry in self.entries:
            first = entry.best.runs[0]
            row: dict[str, Any] = {"method": entry.method.title}
            for split in ("validation", "test"):
                if entry.best.mean(split) is not None:
                    row[split], row[f"{split} sd"] = self._score(entry, split)
            if cell := cells.beside(first, entry.method, self.results):
                row |= {"published": cell.mean, "published sd": cell.std, "source": cell.source}
            if self.is_comparison:
                row["rate"] = first.settings.get("learning_rate")
            tried = sum(not each.runs[0].fresh_seed for each in entry.configurations)
            row |= {"seeds": len(entry.best.runs), "configurations": tried}
            rows.append(row | {"verdict": self.verdict(entry)})
        scores = [f"{x}{sd}" for x in ("validation", "test", "published") for sd in ("", " sd")]
        order = ["method", "rate", *scores, "source", "seeds", "configurations", "verdict"]
        return pd.DataFrame(rows, columns=order).dropna(axis="columns", how="all")

    def _score(self, entry: Entry, split: str) -> tuple[float, float | None]:
        scores = scores_of(entry, split)
        return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else None


def contests(results: Results) -> list[Contest]:
    return [
        _rank(title, [row for entry in entries for row in _rows(entry)], results)
        for title, entries in methods.contests(results).items()
    ]


def _rows(entry: Entry) -> list[Entry]:
    """Test data never selects: with no validation scores, each configuration has a row."""
    configurations = entry.configurations
    if len(configurations) == 1 or entry.best.diverged or entry.best.mean("validation") is not None:
        return [entry]
    keys = winners.varied(configurations)
    details = (
        methods.describe(each.runs[0], keys) or f"data {each.runs[0].inputs[:6]}"
        for each in configurations
    )
    pairs = zip(details, configurations, strict=True)
    return [Entry(entry.method._replace(detail=detail), [each]) for detail, each in pairs]


def _rank(title: str, entries: list[Entry], results: Results) -> Contest:
    finished = [entry for entry in entries if not entry.best.diverged]
    # A comparison's winner is a choice, which test data may not make.
    tested = all(x.best.mean("test") is not None and not x.best.runs[0].method for x in finished)
    split = "test" if tested else "validation"
    finished.sort(
        key=lambda entry: entry.best.mean(split) or 0, reverse=entries[0].best.runs[0].maximize
    )
    return Contest(title, split, finished + [x for x in entries if x.best.diverged], results)
