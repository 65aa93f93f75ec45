"""Which methods are behind the best, when all have run on the same seeds."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import stats

# Below 5%, since a method that cannot be told from the best leaves the next one another chance.
LEVEL = 0.04


def behind(scores: Sequence[Sequence[float]]) -> list[bool]:
    """`scores` has a row for each method, best first, and a column for each seed.

    From the worst up, each is tried against the best by the studentised range, with the noise
    left once each seed's own effect is taken out. For two methods that is the paired t-test. Only
    the methods ahead of it count towards the noise, so an erratic loser hides no other difference.
    """
    # Runs that came out the same are one method, and no evidence that there is little noise.
    rows = list(dict.fromkeys(map(tuple, scores)))
    table, contenders = np.array(rows), len(rows)
    seeds, verdicts = table.shape[1], {rows[0]: False}
    for count in range(len(rows), 1, -1):
        pool, freedom = table[:count], (count - 1) * (seeds - 1)
        residuals = pool - pool.mean(axis=0) - pool.mean(axis=1, keepdims=True) + pool.mean()
        error = np.sqrt((residuals**2).sum() / freedom / seeds)
        limit = _critical(contenders, freedom) * error
        verdicts[rows[count - 1]] = is_behind = bool(abs(pool[-1].mean() - pool[0].mean()) > limit)
        contenders -= is_behind
    return [verdicts[tuple(row)] for row in scores]


@functools.cache
def _critical(methods: int, freedom: int) -> float:
    return float(stats.studentized_range.isf(LEVEL, methods, freedom))
