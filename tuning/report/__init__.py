"""`keras-demon report`: one HTML page from a folder of results, with its tables and figures."""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from tuning import results, storage
from tuning.report import code, figures, standings
from tuning.reproduction import cells
from tuning.results import winners

PAGE, FILES = "report.html", "report"
_FIGURES = {
    "curves": figures.curves,
    "differences": figures.differences,
    "rates": figures.rates,
    "heat-maps": figures.heat_maps,
    "schedules": figures.schedules,
}


def read(folder: Path) -> results.Results:
    """A search, a run of `train`, or a folder of such runs."""
    inside = sorted(folder.glob(f"*/{results.RESULT}"))
    if not inside or any((folder / name).exists() for name in (results.RESULT, results.SEARCH)):
        return results.read(folder)
    return results.Results(folder.resolve().name, list(map(results.read_run, inside)), len(inside))


def write(folder: Path) -> Path:
    """Write the page, and beside it a folder of the same tables and figures. It changes no run."""
    found = read(folder)
    (folder / FILES).mkdir(exist_ok=True)
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        sections = [_section(contest, folder / FILES) for contest in standings.contests(found)]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = templates.get_template("page.jinja").render(results=found, sections=sections)
    with storage.replacing(folder / PAGE) as partial:
        partial.write_text(page, encoding="utf-8")
    return folder / PAGE


def _section(contest: standings.Contest, files: Path) -> dict[str, Any]:
    stem, table = re.sub(r"\W+", "-", contest.title).strip("-")[-100:], contest.table()
    _export(table, files / stem)
    images = {}
    for name, draw in _FIGURES.items():
        if figure := draw(contest):
            figures.save(figure, files / f"{stem}-{name}")
            images[name] = base64.b64encode((files / f"{stem}-{name}.png").read_bytes()).decode()
    first, closed = contest.entries[0].best.runs[0], contest.results.closed
    problem = str(first.settings.get("problem"))
    return {
        "contest": contest,
        "first": first,
        "table": as_text(table),
        "images": images,
        "not_comparable": cells.why_not_comparable(first) if first.is_of_a_problem else None,
        "papers_examples": None if first.limit else cells.TRAINING_EXAMPLES.get(problem),
        "settings": [
            (
                x.method.title,
                code.line(x.best.runs[0]),
                winners.edge_warnings(x.configurations, closed),
            )
            for x in contest.entries
            if not x.best.diverged
        ],
    }


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """With each mean and its standard deviation in one cell."""
    text = table.drop(columns=[column for column in table if column.endswith(" sd")])
    for column in {"validation", "test", "published"}.intersection(table):
        spreads = table.get(f"{column} sd", table[column] * float("nan"))
        show = cells.show if column == "published" else standings.rounded
        text[column] = [
            "" if pd.isna(mean) else show(mean, None if pd.isna(sd) else sd)
            for mean, sd in zip(table[column], spreads, strict=True)
        ]
    if "rate" in table:
        text["rate"] = ["" if pd.isna(rate) else f"{rate:g}" for rate in table.rate]
    return text.fillna("")


def _export(table: pd.DataFrame, stem: Path) -> None:
    table.assign(method=table.method.map(results.cell)).to_csv(f"{stem}.csv", index=False)
    text = as_text(table)
    text.to_latex(f"{stem}.tex", index=False, escape=True)
    plain = text.method.str.replace(r"([\\`*_<>\[\]|&])", r"\\\1", regex=True)
    markdown = text.assign(method=plain).to_markdown(index=False, disable_numparse=True)
    Path(f"{stem}.md").write_text(markdown + "\n", encoding="utf-8")
