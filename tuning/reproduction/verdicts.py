"""Whether our scores are the paper's: an equivalence test, which noise cannot pass."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

import model_zoo
from tuning.reproduction.cells import SEEDS, Cell

REPRODUCED, DIFFERENT, INCONCLUSIVE = "reproduced", "different", "inconclusive"
# Shares of the published figure, of about the size that the paper counts as a win.
MARGINS = {"error": 0.05, "perplexity": 0.02, "loss": 0.005, "Inception score": 0.02}

Scores = Sequence[float | None]  # One for each seed, and None where it diverged.


class Sample(NamedTuple):
    mean: float
    std: float
    seeds: int

    @classmethod
    def of(cls, scores: Scores) -> "Sample | None":
        """None unless there are two seeds or more, and none diverged."""
        finite = [score for score in scores if score is not None]
        if len(finite) < max(len(scores), 2):
            return None
        return cls(statistics.fmean(finite), statistics.stdev(finite), len(finite))


def interval(one: Sample, other: Sample, confidence: float) -> tuple[float, float]:
    """Welch's, for the first mean less the second."""
    parts = [(each.std**2 / each.seeds, each.seeds - 1) for each in (one, other)]
    variance, half = sum(part for part, _ in parts), 0.0
    if variance:
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
        half = stats.t.ppf((1 + confidence) / 2, freedom) * math.sqrt(variance)
    return one.mean - other.mean - half, one.mean - other.mean + half


def sign(one: Sample, other: Sample) -> int:
    """Of the difference, if Welch's t-test finds one at the 5% level."""
    low, high = interval(one, other, 0.95)
    return int(low > 0) - int(high < 0)


def metric_of(problem: str) -> str:
    return "Inception score" if problem == "cifar10-ncsn" else model_zoo.get(problem).metric


def verdict(scores: Scores, cell: Cell) -> str:
    """By where the 90% interval of the difference lies: within the margin, or beyond it."""
    all_diverged = len(scores) > 1 and all(score is None for score in scores)
    ours = Sample.of(scores)
    if math.isinf(cell.mean):
        return REPRODUCED if all_diverged else DIFFERENT if ours else INCONCLUSIVE
    if ours is None:
        return DIFFERENT if all_diverged else INCONCLUSIVE
    low, high = interval(ours, Sample(cell.mean, cell.std or ours.std, SEEDS), 0.9)
    margin = MARGINS[metric_of(cell.problem)] * cell.mean
    if -margin <= low and high <= margin:
        return REPRODUCED
    return DIFFERENT if low > margin or high < -margin else INCONCLUSIVE


def order(column: Sequence[tuple[Cell, Scores]]) -> str | None:
    """A sentence on whether the paper's order of a column's methods holds."""
    known = [
        (cell.method.title, Sample(cell.mean, cell.std, SEEDS), ours)
        for cell, scores in column
        if cell.std is not None and (ours := Sample.of(scores))
    ]
    pairs = [(a, b, sign(a[1], b[1])) for a, b in itertools.combinations(known, 2)]
    signs = [(f"{a[0]} and {b[0]}", paper * sign(a[2], b[2])) for a, b, paper in pairs if paper]
    if not signs:
        return None
    same, turned = (sum(x == wanted for _, x in signs) for wanted in (1, -1))
    state = "does not hold" if turned else "holds" if same == len(signs) else "is not contradicted"
    listed = "; ".join(names for names, x in signs if x < 0)
    return (
        f"The paper's order {state}. Of the {len(signs)} pairs of methods that it tells apart, "
        f"ours agree on {same}, cannot tell {len(signs) - same - turned} apart, and reverse "
        + (f"{turned}: {listed}." if turned else "none.")
    )
