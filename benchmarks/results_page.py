"""Writes docs/results.md from docs/results.csv, after adding the runs in any folders given.

python -m benchmarks.results_page [FOLDER...]
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from tuning import report
from tuning.report import standings
from tuning.reproduction import cells as published
from tuning.results.methods import Method

DOCS = Path(__file__).parents[1] / "docs"
KEY = ["problem", "epochs", *Method._fields]
Scores = dict[tuple[str, int, Method], pd.Series]

_INTRODUCTION = """# Results

Each result that the Demon paper publishes is **reproduced** (Welch's t-test cannot tell ours from
it at the 5% level), **different**, or not run. Ours are last-epoch test scores, as mean ± standard
deviation over seeds, trained on the whole training set on a CPU; with one seed, the test borrows
the paper's deviation. [results.csv](results.csv) lists every run, and
`python -m benchmarks.results_page FOLDER` adds more and writes this page.

Published figures are error in %, perplexity (ptb-lstm), loss (mnist-vae) or Inception score
(cifar10-ncsn). They come from the paper's appendix, from its first author's post of 2020, and from
its last version (arXiv 1910.04952v4), which does not delay Demon. Table 14, OneCycle in section H
and the runs that diverged are left out, and Wilson et al.'s appendix publishes no scores.
"""
_DIFFERENCES = """## Where ours differ

- **The VAE's lower losses** come in part from more data. We train on all 60,000 images, and the
  paper's appendix says 50,000. With `--limit 50000`, seed 0 goes from 138.11 to 139.78 for SGDM,
  and from 136.93 to 137.99 for Demon SGDM, which closes three quarters and two fifths of the gaps.
  torch's initialisation in place of Glorot's does not help to explain them: SGDM then gets 137.77.
- **ResNet-20 with step decay** has one seed, at the paper's rate of 0.3. The paper does not give
  its weight decay or augmentation, and we have not tuned the rate for [ours](zoo.md).
"""


def rows_of(folder: Path) -> Iterator[dict[str, Any]]:
    for run in report.read(folder).runs:
        if not published.why_not_comparable(run) and not run.holdout:
            settings = run.settings
            key = settings["problem"], settings["epochs"], *Method.of(run)
            yield dict(zip(KEY, key, strict=True)) | {
                "seed": run.seed,
                "learning_rate": settings["learning_rate"],
                "momentum": settings.get("momentum"),
                "test": run.test and round(run.test, 3),
            }


def _ours(scores: pd.Series) -> str:
    if scores.isna().any():
        return "diverged"
    if len(scores) == 1:
        return f"{scores.mean():.2f} (1 seed)"
    return f"{scores.mean():.2f} ± {scores.std():.2f} ({len(scores)} seeds)"


def _status(scores: pd.Series, cell: published.Published) -> str:
    spread = scores.std() if len(scores) > 1 else cell.std
    ours, theirs = (
        (scores.mean(), spread, max(len(scores), 2)),
        (cell.mean, cell.std, published.SEEDS),
    )
    if scores.isna().any() or standings.differ(ours, theirs):
        return f"different ({'lower' if scores.mean(skipna=False) < cell.mean else 'higher'})"
    return "reproduced"


def _command(method: Method, grid: str) -> str:
    if grid:
        return f"`tune {grid}`"
    delay = f" --delay {method.delay:g}" if method.optimizer.startswith("demon") else ""
    return f"`train --optimizer {method.optimizer}{delay}`"


def _what_ran(scores: Scores) -> str:
    rows = []
    for (problem, epochs, method), own in scores.items():
        cell = published.cells().get((problem, epochs, method))
        beside = [f"{cell.mean:.2f} ± {cell.std:.2f}", _status(own, cell)] if cell else ["", ""]
        rows.append([problem, epochs, method.title, _ours(own), *beside])
    header = ["problem", "epochs", "method", "ours", "published", "status"]
    return pd.DataFrame(rows, columns=header).to_markdown(index=False, disable_numparse=True)


def _all_cells(problem: str, scores: Scores) -> str:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for key, cell in published.cells().items():
        if key[0] == problem:
            status = f"**{_status(scores[key], cell)}**" if key in scores else "not run"
            row = rows.setdefault((key[2].title, _command(key[2], cell.grid)), {})
            row[f"{key[1]} epochs"] = f"{cell.mean:.2f} ± {cell.std:.2f}, {status}"
    table = pd.DataFrame.from_dict(rows, orient="index").fillna("")
    table = table.rename_axis(["method", "command"]).sort_index().reset_index()
    return table.to_markdown(index=False, disable_numparse=True)


def page(runs: pd.DataFrame) -> str:
    scores = {(x[0], x[1], Method(*x[2:])): own.test for x, own in runs.groupby(KEY)}
    parts = [
        _INTRODUCTION,
        "## What has run\n",
        _what_ran(scores) + "\n",
        _DIFFERENCES,
        "## Every published result\n",
    ]
    parts.append(
        "Run a cell as `keras-demon train PROBLEM --epochs N ...` where the paper prints its\n"
        "settings, and as `keras-demon tune GRID --epochs N` where it does not; add `--out DIR`.\n"
    )
    for problem in dict.fromkeys(key[0] for key in published.cells()):
        parts += [f"### {problem}\n", _all_cells(problem, scores) + "\n"]
    return "\n".join(parts)


def stored_runs() -> pd.DataFrame:
    return pd.read_csv(DOCS / "results.csv", keep_default_na=False, na_values={"test": [""]})


def main(folders: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    rows = stored_runs().to_dict("records") + [row for x in folders or () for row in rows_of(x)]
    runs = pd.DataFrame(rows).drop_duplicates([*KEY, "seed"], keep="last")
    runs.sort_values([*KEY, "seed"]).to_csv(DOCS / "results.csv", index=False)
    (DOCS / "results.md").write_text(page(stored_runs()), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
