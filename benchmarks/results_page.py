"""Adds the runs of `keras-demon reproduce` to docs/results.csv, and their tables to results.md.

python -m benchmarks.results_page [FOLDER...]
"""

import re
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from tuning.reproduction import table

DOCS = Path(__file__).parents[1] / "docs"
_KEY = ["problem", "epochs", "method", "source", "seed"]
_TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end -->)", re.DOTALL)


def page(text: str, runs: pd.DataFrame) -> str:
    parts = [
        f"## {title}\n\n{rows.to_markdown(index=False, disable_numparse=True)}\n\n{order or ''}\n"
        for title, rows, order in table.columns(runs)
    ]
    return _TABLES.sub(lambda _: "\n".join(parts), text)


def main(folders: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    runs = pd.concat([pd.read_csv(DOCS / "results.csv"), *map(table.runs_of, folders or ())])
    runs = runs.drop_duplicates(_KEY, keep="last").sort_values(_KEY)
    runs.to_csv(DOCS / "results.csv", index=False)
    path = DOCS / "results.md"
    path.write_text(page(path.read_text(encoding="utf-8"), runs), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
