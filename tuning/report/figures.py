"""Learning curves, scores against the rate, differences by seed, and schedules."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter
from scipy import stats

from tuning.report.standings import Contest, scores_of
from tuning.results import Configuration, Run
from tuning.results.methods import Entry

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


def _style(place: int) -> dict[str, Any]:
    """The leader lies on top, and is the thickest."""
    return {"color": f"C{place}", "linewidth": 1.1 if place else 2.2, "zorder": 20 - place}


def _legend(figure: Figure, entries: list[Entry]) -> Figure:
    lines = [matplotlib.lines.Line2D([], [], **_style(place)) for place in range(len(entries))]
    titles = [entry.method.title for entry in entries]
    figure.legend(lines, titles, loc="outside lower center", ncols=min(len(entries), 3))
    return figure


def _by_seed(columns: Iterable[list[Any]]) -> pd.DataFrame:
    """A row per epoch, from 1. Seeds that stopped early have gaps."""
    series = [pd.Series(column, dtype=float) for column in columns]
    return pd.concat(series, axis="columns").rename(index=lambda epoch: epoch + 1)


def _curve(configuration: Configuration, name: str) -> pd.DataFrame:
    return _by_seed(run.curves.get(name, []) for run in configuration.runs)


def _steps(run: Run) -> np.ndarray:
    """At the end of each epoch. Where no steps are on record, the epochs."""
    epochs = max(map(len, run.curves.values()), default=0)
    return np.arange(1, epochs + 1) * (run.steps / max(epochs, 1) or 1)


def _seconds(run: Run) -> list[float]:
    steps = _steps(run)
    return run.epoch_seconds or list(steps * run.seconds / max(steps, default=1))


def _focus(axes: Any, late: list[float], last: list[float]) -> None:
    """The first epochs, or one method far behind, would squeeze the differences out of sight."""
    if late and last:
        middle = np.median(last)
        reach = max(3 * np.median(np.abs(np.subtract(late, middle))), 1e-12)
        kept = [value for value in late if abs(value - middle) <= reach]
        kept += [value for value in last if abs(value - middle) <= 3 * reach] + last[:1]
        if margin := 0.08 * np.ptp(kept):
            axes.set_ylim(min(kept) - margin, max(kept) + margin)


def curves(contest: Contest) -> Figure | None:
    """The held-out score by step and by second, and the training score and loss by step."""
    entries = [x for x in _shown(contest) if x.best.runs[0].curves.get(contest.split)]
    if not entries:
        return None
    first = entries[0].best.runs[0]
    held_out = f"{first.metric}, {contest.split}"
    wanted = [(contest.split, held_out, "step"), (contest.split, held_out, "second")]
    wanted += [("train", f"{first.metric.removeprefix('val_')}, training", "step")]
    wanted += [("loss", "training loss", "step")] * (
        first.curves.get("loss") != first.curves.get("train")
    )
    wanted = [each for each in wanted if first.curves.get(each[0])]
    columns = 3 if len(wanted) == 3 else 2
    figure, grid = panels(len(wanted), columns, size=(9.6 / columns, 3.5))
    for axes, (name, label, unit) in zip(grid, wanted, strict=True):
        late, last = [], []
        for place, entry in enumerate(entries):
            seeds = _curve(entry.best, name)
            clock = _steps if unit == "step" else _seconds
            # The median leaves out the one seed that paid for compiling.
            times = _by_seed(list(clock(run)) for run in entry.best.runs).median(axis="columns")
            mean, spread = seeds.mean(axis="columns"), seeds.std(axis="columns")
            # With `validation_freq`, there are fewer scores than epochs.
            times = times.iloc[:: -max(len(times) // max(len(mean), 1), 1)][: len(mean)][::-1]
            axes.plot(times, mean, marker="o" if len(mean) == 1 else None, **_style(place))
            if place < 3:  # More bands would hide the lines.
                band = {"color": f"C{place}", "alpha": 0.15, "linewidth": 0}
                axes.fill_between(times, mean - spread, mean + spread, **band)
            late += mean.iloc[len(mean) // 5 :].dropna().tolist()
            last += mean.dropna().tolist()[-1:]
        _focus(axes, late, last)
        axes.set(xlabel=unit if first.steps or unit != "step" else "epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6))
    return _legend(figure, entries)


def schedules(contest: Contest) -> Figure | None:
    """The learning rate and the momentum at the end of each epoch, as recorded."""
    entries = _shown(contest)
    names = ("learning_rate", "momentum")
    recorded = [name for name in names if any(name in x.best.runs[0].curves for x in entries)]
    if not recorded:
        return None
    figure, grid = panels(len(recorded), 2, size=(9.4 / len(recorded), 3.6))
    for axes, name in zip(grid, recorded, strict=True):
        for place, entry in enumerate(entries):
            axes.plot(_curve(entry.best, name)[0], **_style(place))
        axes.set(xlabel="epoch", ylabel=name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if name == "learning_rate":  # A decay to 0 would take up most of a logarithmic axis.
            peaks = [_curve(entry.best, name)[0].max() for entry in entries]
            lowest = min((peak for peak in peaks if peak > 0), default=1)
            axes.set(
                yscale="log",
                ylim=(max(axes.dataLim.y0, lowest / 100) / 1.5, 1.5 * max(lowest, *peaks)),
            )
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return _legend(figure, entries)


def score_grid(entry: Entry, short: bool = False) -> pd.DataFrame:
    """Validation scores by momentum and rate: the best over other settings, inf if all diverged."""
    rows = []
    for each in reversed(entry.configurations):  # So that the best comes last.
        rate, momentum = each.settings.get("learning_rate"), each.settings.get("momentum", "")
        score, first = math.inf if each.diverged else each.mean("validation"), each.runs[0]
        wanted = not first.fresh_seed and short == (first.shortened and not first.is_of_a_problem)
        if wanted and isinstance(rate, int | float) and score is not None:
            rows.append((momentum, rate, score))
    table = pd.DataFrame(rows, columns=["momentum", "rate", "score"])
    return table.groupby(["momentum", "rate"]).score.last().unstack()


def rates(contest: Contest) -> Figure | None:
    """The best validation score at each rate, for full runs and for a climb's short ones."""
    entries = contest.entries[:MAX_METHODS]
    maximize = entries[0].best.runs[0].maximize
    lengths = {"full runs": False, "short runs": True}
    grids = {title: [score_grid(x, short) for x in entries] for title, short in lengths.items()}
    grids = {title: each for title, each in grids.items() if any(x.shape[1] > 1 for x in each)}
    if not grids:
        return None
    figure, grid = panels(len(grids), 2, size=(9.4 / len(grids), 4))
    for axes, (title, tables) in zip(grid, grids.items(), strict=True):
        lines = [(x.replace(math.inf, -math.inf).max() if maximize else x.min()) for x in tables]
        lines = [line.astype(float) for line in lines]
        finite = [line[np.isfinite(line)] for line in lines]
        for place, (line, kept) in enumerate(zip(lines, finite, strict=True)):
            axes.plot(kept, marker="o", markersize=4, **_style(place))
            lost, edge = line.index.difference(kept.index), 0.02 if maximize else 0.98
            marks = {"transform": axes.get_xaxis_transform(), "color": f"C{place}"}
            axes.plot(lost, [edge] * len(lost), "x", **marks)
        best = [(line.max() if maximize else line.min()) for line in finite if len(line)]
        _focus(axes, [value for line in finite for value in line], best)
        axes.set(title=title, xscale="log", xlabel="learning rate (x: diverged)")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.set(ylabel=f"{entries[0].best.runs[0].metric}, validation")
    return _legend(figure, entries)


def heat_maps(contest: Contest) -> Figure | None:
    grids = {entry.method.title: score_grid(entry) for entry in contest.entries[:MAX_METHODS]}
    # A random search fills no grid, and one row is a line in the figure of rates.
    grids = {title: x for title, x in grids.items() if min(x.shape) > 1 and max(x.shape) <= 20}
    if not grids:
        return None
    tallest = max(len(scores) for scores in grids.values())
    figure, grid = panels(len(grids), 2, size=(4.5, 1.1 + 0.4 * tallest))
    cells = np.concatenate([scores.to_numpy().ravel() for scores in grids.values()])
    finite, maximize = cells[np.isfinite(cells)], contest.entries[0].best.runs[0].maximize
    colours = matplotlib.colormaps["YlGn" if maximize else "YlGn_r"].with_extremes(bad="0.85")
    for axes, (title, scores) in zip(grid, grids.items(), strict=True):
        # A cell's colour is its rank among all the cells, which no outlier can flatten.
        ranks = scores.map(lambda x: stats.percentileofscore(finite, x) if np.isfinite(x) else None)
        axes.imshow(ranks.astype(float), colours, vmin=0, vmax=100, aspect="auto", alpha=0.7)
        for (row, column), score in np.ndenumerate(scores.to_numpy()):
            text = "" if np.isnan(score) else "diverged" if np.isinf(score) else f"{score:.4g}"
            axes.text(column, row, text, ha="center", va="center", fontsize=8)
        axes.set_xticks(range(scores.shape[1]), [f"{rate:.3g}" for rate in scores.columns])
        axes.set_yticks(range(len(scores)), map(str, scores.index))
        axes.set(title=title, xlabel="learning rate", ylabel="momentum")
    return figure


def differences(contest: Contest) -> Figure | None:
    """Each method's score less the leader's, seed by seed."""

    def by_seed(entry: Entry) -> pd.Series:
        seeds = sorted((run.seed, run.fold or 0) for run in entry.best.runs)
        return pd.Series(scores_of(entry, contest.split), map(str, seeds))

    entries = _shown(contest)
    gaps = [(by_seed(entry) - by_seed(entries[0])).dropna() for entry in entries[1:]]
    if not any(len(each) > 1 for each in gaps):
        return None
    figure, (axes,) = panels(1, 1, size=(9.4, 1.1 + 0.35 * len(gaps)))
    for place, each in enumerate(gaps, 1):
        axes.plot(each, [place] * len(each), "o", color=f"C{place}", alpha=0.6)
        axes.plot(each.mean(), place, "|", color="black", markersize=16)
    sizes = [abs(each).max() for each in gaps if abs(each).max() > 0]
    if sizes and max(sizes) > 20 * min(sizes):
        axes.set_xscale("symlog", linthresh=min(sizes))
        axes.xaxis.set_major_formatter("{x:g}")  # Mathtext is off, so that names stay text.
    axes.axvline(0, color="C0")
    axes.set_yticks(range(1, len(entries)), [entry.method.title for entry in entries[1:]])
    metric, leader = entries[0].best.runs[0].metric, entries[0].method.title
    axes.set(
        ylim=(len(gaps) + 0.6, 0.4), xlabel=f"{metric}, less that of {leader} on the same seed"
    )
    return figure
