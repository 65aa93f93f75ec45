"""The paper's table, with ours beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from tuning import results, storage
from tuning.errors import UsageError
from tuning.reproduction import cells, verdicts
from tuning.reproduction.verdicts import Sample, Scores

COLUMNS = ["problem", "epochs", "method", "source", "seed", "learning_rate", "momentum", "score"]
FILE = "reproduction.csv"


def runs_of(folder: Path) -> pd.DataFrame:
    """A row for each finished run of a published cell. The score is empty if it diverged."""
    found = results.read(folder)
    if not found.cells:
        raise UsageError(f"{folder} was not written by `keras-demon reproduce`.")
    finals: dict[str, list[results.Run]] = {}
    for run in found.runs:
        if not run.holdout:
            finals.setdefault(storage.digest(run.settings), []).append(run)
    rows = []
    for name, settings in found.cells.items():
        problem, epochs, rest = name.split(", ", 2)
        for run in finals.get(settings, ()):
            score = run.final.get("inception_score", run.test)
            cell = [problem, int(epochs.split()[0]), *rest.rsplit(", ", 1)]
            values = [run.settings.get(key) for key in ("learning_rate", "momentum")]
            rows.append([*cell, run.seed, *values, score and round(score, 3)])
    return pd.DataFrame(rows, columns=COLUMNS)


def columns(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str | None]]:
    """For each problem and budget: a title, a table, and a sentence on the methods' order."""
    by_name = {cell.name: cell for cell in cells.cells()}
    for (problem, epochs), column in runs.groupby(["problem", "epochs"], sort=False):
        title, rows, compared = f"{problem}, {epochs} epochs", list[dict[str, Any]](), []
        for (method, source), own in column.groupby(["method", "source"], sort=False):
            scores = [None if pd.isna(score) else float(score) for score in own.score]
            row = {"method": method, "ours": _ours(scores), "seeds": len(scores), "source": source}
            if cell := by_name.get(f"{title}, {method}, {source}"):
                row |= {
                    "published": cells.show(cell.mean, cell.std),
                    "verdict": verdicts.verdict(scores, cell),
                }
                compared.append((cell, scores))
            rows.append(row | {"rank": own.score.mean(skipna=False)})
        metric = verdicts.metric_of(str(problem))
        table = pd.DataFrame(rows).sort_values("rank", ascending=metric != "Inception score")
        shown = ["method", "ours", "seeds", "published", "source", "verdict"]
        margin = f"{metric}; the margin is {100 * verdicts.MARGINS[metric]:g}%"
        table = table.reindex(columns=shown).fillna("")
        yield f"{title} ({margin})", table, verdicts.order(compared)


def _ours(scores: Scores) -> str:
    if None in scores:
        return f"{scores.count(None)} diverged"
    sample = Sample.of(scores)
    return f"{sample.mean:.2f} ± {sample.std:.2f}" if sample else f"{scores[0]:.2f}"
