"""Learning curves, heat maps and schedules."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from tuning.report.standings import Contest, Entry
from tuning.results import Configuration

MAX_METHODS = 10  # As many as there are colours. Tables hold them all.


def panels(
    count: int, columns: int, size: tuple[float, float] = (4.4, 3.4)
) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def save(figure: Figure, stem: Path) -> None:
    for kind in ("png", "pdf"):
        figure.savefig(f"{stem}.{kind}", dpi=110)


def _shown(contest: Contest) -> list[Entry]:
    return [entry for entry in contest.entries if not entry.best.diverged][:MAX_METHODS]


def _by_seed(configuration: Configuration, curve: str) -> pd.DataFrame:
    """A row per epoch, from 1. Seeds that stopped early have gaps."""
    columns = [pd.Series(run.curves.get(curve, []), dtype=float) for run in configuration.runs]
    return pd.concat(columns, axis="columns").rename(index=lambda epoch: epoch + 1)


def _finish(figure: Figure, grid: list[Any], lines: list[Any], entries: list[Entry]) -> Figure:
    for axes in grid:
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(lines, [x.title for x in entries], loc="outside right upper")
    return figure


def curves(contest: Contest) -> Figure | None:
    """Dotted for training and solid for held-out data, with bands of one standard deviation."""
    if not (entries := _shown(contest)):
        return None
    figure, (axes,) = panels(1, 1, size=(9, 4.4))
    lines, late = [], []
    for colour, entry in enumerate(entries):
        for curve, style in (("train", ":"), (contest.split, "-")):
            seeds = _by_seed(entry.best, curve)
            mean, spread = seeds.mean(axis="columns"), seeds.std(axis="columns")
            marker = "o" if len(mean) == 1 else None
            (line,) = axes.plot(mean, style, color=f"C{colour}", marker=marker)
            axes.fill_between(
                mean.index,
                mean - spread,
                mean + spread,
                color=f"C{colour}",
                alpha=0.15,
                linewidth=0,
            )
            late += mean.iloc[len(mean) // 5 :].dropna().tolist()
        lines.append(line)
    # The first epochs would squeeze the differences out of sight.
    if late and (margin := 0.08 * np.ptp(late)):
        axes.set_ylim(min(late) - margin, max(late) + margin)
    metric = entries[0].best.runs[0].metric
    axes.set(title=contest.title, ylabel=f"{metric} (dotted: train, solid: {contest.split})")
    return _finish(figure, [axes], lines, entries)


def schedules(contest: Contest) -> Figure | None:
    """The learning rate and the momentum at the end of each epoch, as recorded."""
    entries = _shown(contest)
    names = ("learning_rate", "momentum")
    recorded = [name for name in names if any(name in x.best.runs[0].curves for x in entries)]
    if not recorded:
        return None
    figure, grid = panels(len(recorded), 2, size=(9 / len(recorded), 3.2))
    for axes, name in zip(grid, recorded, strict=True):
        lines = [axes.plot(_by_seed(entry.best, name)[0])[0] for entry in entries]
        axes.set(ylabel=name.replace("_", " "), yscale="linear" if name == "momentum" else "log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return _finish(figure, grid, lines, entries)


def score_grid(entry: Entry) -> pd.DataFrame:
    """Validation scores by momentum and rate: the best over other settings, inf if all diverged."""
    rows = []
    for each in reversed(entry.configurations):  # So that the best comes last.
        rate, momentum = each.settings.get("learning_rate"), each.settings.get("momentum", "")
        score = math.inf if each.diverged else each.mean("validation")
        if isinstance(rate, int | float) and score is not None:
            rows.append((momentum, rate, score))
    table = pd.DataFrame(rows, columns=["momentum", "rate", "score"])
    return table.groupby(["momentum", "rate"]).score.last().unstack()


def heat_maps(contest: Contest) -> Figure | None:
    grids = {entry.title: score_grid(entry) for entry in contest.entries[:MAX_METHODS]}
    # A random search fills no grid.
    grids = {title: x for title, x in grids.items() if x.size > 1 and max(x.shape) <= 20}
    if not grids:
        return None
    tallest = max(len(scores) for scores in grids.values())
    figure, grid = panels(len(grids), 2, size=(4.5, 1.1 + 0.4 * tallest))
    cells = np.concatenate([scores.to_numpy().ravel() for scores in grids.values()])
    finite, maximize = cells[np.isfinite(cells)], contest.entries[0].best.runs[0].maximize
    # One scale for all, which leaves the worst quarter of the scores beyond its end.
    low, high = np.quantile(finite if finite.size else [0], [0.25, 1] if maximize else [0, 0.75])
    colours = matplotlib.colormaps["YlGn" if maximize else "YlGn_r"].with_extremes(bad="0.85")
    for axes, (title, scores) in zip(grid, grids.items(), strict=True):
        axes.imshow(scores, colours, vmin=low, vmax=high, aspect="auto", alpha=0.7)
        for (row, column), score in np.ndenumerate(scores.to_numpy()):
            text = "" if np.isnan(score) else "diverged" if np.isinf(score) else f"{score:.4g}"
            axes.text(column, row, text, ha="center", va="center", fontsize=8)
        axes.set_xticks(range(scores.shape[1]), [f"{rate:.3g}" for rate in scores.columns])
        axes.set_yticks(range(len(scores)), map(str, scores.index))
        axes.set(title=title, xlabel="learning rate", ylabel="momentum")
    return figure
