"""Wilson et al.'s least-squares problem, on which adaptive methods call every new point positive.

A point's features are its label, two ones, and ones of its own: one if the label is 1, five if it
is -1. Training sets are drawn from a population in which the share p is positive (appendix C).
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse

import keras_demon
from tuning.report.figures import panels
from tuning.studies.descent import iterates

SHARES = (0.65, 0.8, 0.9)
POPULATIONS = (100, 300, 1_000, 10_000, 1_000_000)
EXAMPLES = 100
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("sgd", {"learning_rate": 0.3}),
    "heavy ball": ("sgdm", {"learning_rate": 0.1}),
    "Demon SGD": ("demon-sgd", {"learning_rate": 0.1}),
    "AdaGrad": ("adagrad", {"learning_rate": 0.02, "initial_accumulator_value": 0, "epsilon": 0}),
    "RMSProp": ("rmsprop", {"learning_rate": 2e-4, "rho": 0.999, "epsilon": 0}),
    "Adam": ("adam", {"learning_rate": 1e-3, "epsilon": 0}),
    "Demon Adam": ("demon-adam", {"learning_rate": 1e-4, "epsilon": 0}),
}


def features(labels: np.ndarray) -> np.ndarray:
    own = np.repeat(np.eye(len(labels)), np.where(labels > 0, 1, 5), axis=1)
    return np.column_stack([labels, np.ones((len(labels), 2)), own])


def minimum_norm_solution(labels: np.ndarray) -> np.ndarray:
    """Appendix A's closed form, with 3n- + 5 where it prints 3n- + 3."""
    positives, negatives = np.sum(labels > 0), np.sum(labels < 0)
    denominator = 15 * positives + 3 * negatives + 8 * positives * negatives + 5
    alpha = np.where(labels > 0, 4 * negatives + 5, -(4 * positives + 1)) / denominator
    return features(labels).T @ alpha


class Sample(NamedTuple):
    """A training set: the `labels` of the distinct points drawn, and which of them each draw is."""

    share: float
    population: int
    labels: np.ndarray
    draws: np.ndarray

    @property
    def data(self) -> np.ndarray:
        return features(self.labels)[self.draws]

    def error(self, w: np.ndarray) -> float:
        """Over the whole population. An unseen point's own features have weight 0."""
        wrong = np.sum(features(self.labels) @ w * self.labels <= 0)
        positives = round(self.share * self.population)
        for label, count in ((1, positives), (-1, self.population - positives)):
            unseen = count - np.sum(self.labels == label)
            wrong += unseen * (label * (label * w[0] + w[1] + w[2]) <= 0)
        return wrong / self.population


def samples() -> list[Sample]:
    generator, drawn = np.random.default_rng(0), []
    for share in SHARES:
        for population in POPULATIONS:
            ids, draws = np.unique(
                generator.integers(population, size=EXAMPLES), return_inverse=True
            )
            labels = np.where(ids < round(share * population), 1.0, -1.0)
            drawn.append(Sample(share, population, labels, draws))
    return drawn


def measure(steps: int = 3000) -> pd.DataFrame:
    drawn, rows = samples(), []
    # All training sets at once, as the blocks of one problem.
    data = sparse.block_diag([sparse.csr_array(sample.data) for sample in drawn], format="csr")
    targets = np.concatenate([sample.labels[sample.draws] for sample in drawn])
    ends = np.cumsum([sample.data.shape[1] for sample in drawn])

    def gradient(w: np.ndarray) -> np.ndarray:
        return data.T @ (data @ w - targets) / EXAMPLES

    for title, (name, arguments) in OPTIMIZERS.items():
        optimizer = keras_demon.get(name, total_steps=steps, **arguments)
        for last in iterates(optimizer, np.zeros(ends[-1]), gradient, steps):
            solutions = np.split(last, ends[:-1])
        for sample, w in zip(drawn, solutions, strict=True):
            labels, closed_form = sample.labels[sample.draws], minimum_norm_solution(sample.labels)
            solved = np.linalg.lstsq(sample.data, labels)[0]
            rows.append(
                {
                    "optimizer": title,
                    "p": sample.share,
                    "population": sample.population,
                    "error": sample.error(w),
                    "training_loss": np.mean((sample.data @ w - labels) ** 2),
                    "distance_to_closed_form": np.linalg.norm(w - closed_form),
                    "closed_form_to_solve": np.linalg.norm(closed_form - solved),
                }
            )
    return pd.DataFrame(rows)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    largest = table[table.population == table.population.max()]
    return largest.drop(columns="population").set_index(["optimizer", "p"])


def draw(table: pd.DataFrame) -> Figure:
    figure, grid = panels(len(SHARES), columns=3)
    for axes, (share, rows) in zip(grid, table.groupby("p"), strict=True):
        axes.axhline(1 - share, color="grey", linestyle="--", label="1 - p")
        # The curves coincide in two groups, so each has a marker of its own.
        for marker, (title, own) in zip(
            "o+x^v13", rows.groupby("optimizer", sort=False), strict=True
        ):
            axes.semilogx(
                own.population,
                own.error,
                marker=marker,
                markersize=9,
                fillstyle="none",
                label=title,
            )
        axes.set(title=f"p = {share}", xlabel="population", ylabel="error", ylim=(-0.02, 0.4))
    figure.legend(handles=grid[0].lines, loc="outside right upper")
    return figure
