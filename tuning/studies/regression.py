"""Section D of the Demon paper: how the rate of convergence falls with the condition number.

Each optimizer's own `rule` and schedules run on arrays that hold every setting of its grid, every
distribution and every trial at once.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from keras import ops
from matplotlib.figure import Figure

import keras_demon
from keras_demon.rule import Values
from keras_demon.schedules import Demon
from keras_demon.schedules.schedule import map_numbers
from model_zoo.backend import for_inference
from tuning.report.figures import panels

# As printed, the Discrete problem has condition number kappa**2 / 4.
DISTRIBUTIONS = ("Discrete", "Gaussian", "Discrete, as printed")
FLOOR = 1e-30  # A lower loss is lost to rounding, so the rate is then a lower bound.
KAPPAS = tuple(2**power for power in range(4, 13))
_MOMENTA = (0.5, 0.8, 0.9, 0.95, 0.97, 0.99)
_PLAIN_RATES = tuple(2.0**power for power in range(-9, 2))
_ADAPTIVE_RATES = tuple(3.0**power for power in range(-10, 1))
GRIDS = {
    "SGD": ("sgd", tuple(2 ** (power / 4) for power in range(-12, 5)), (0.0,)),
    "SGDM": ("sgdm", _PLAIN_RATES, _MOMENTA),
    "Demon SGDM": ("demon-sgd", _PLAIN_RATES, _MOMENTA),
    "Adam": ("adam", _ADAPTIVE_RATES, _MOMENTA),
    "Demon Adam": ("demon-adam", _ADAPTIVE_RATES, _MOMENTA),
}


def draw_inputs(kappa: int, trials: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs by step, axis, distribution and trial; and their variance by axis and distribution."""
    generator, steps = np.random.default_rng(kappa), 5 * kappa
    heads = generator.random((steps, trials)) < 0.5
    discrete, gaussian = np.stack([heads, ~heads], 1), generator.normal(size=(steps, 2, trials))
    scales = np.array([[1, 1, 1], [kappa**-0.5, kappa**-0.5, 2 / kappa]])
    inputs = np.stack([discrete, gaussian, discrete], 2) * scales[..., None]
    return inputs.astype("float32"), (scales**2 * [0.5, 1, 0.5]).astype("float32")


def simulator(name: str, settings: Sequence[tuple[float, float]]) -> Callable[..., Any]:
    """Makes a function that trains with each (rate, momentum).

    It gives the last loss and the highest in the second half, by setting, distribution and trial.
    """
    optimizer = keras_demon.get(name)
    key, constants = str(optimizer.momentum_name), optimizer.preview(1)
    rates, momenta = np.array(settings, "float32").T[..., None, None]

    def simulate(start: Any, inputs: Any, variances: Any, steps: Any) -> Any:
        horizon, initial = ops.cast(steps, "float32"), ops.convert_to_tensor(momenta)
        decay = map_numbers(ops.convert_to_tensor, Demon(0.0))
        decay.initial = initial

        def step(t: Any, state: Any) -> Any:
            # The weights are held as their offset from the solution, which keeps their digits.
            offset, slots, _, highest = state
            now, a = ops.cast(t, "float32"), ops.expand_dims(inputs[t], 1)
            h = Values(**{k: ops.convert_to_tensor(v[0]) for k, v in constants.items()})
            h.learning_rate, h.step = ops.convert_to_tensor(rates), now + 1
            setattr(h, key, decay.at(now, horizon) if name.startswith("demon") else initial)
            optimizer.prepare(h)
            gradient = a * (a[0] * offset[0] + a[1] * offset[1])
            offset, slots = optimizer.rule(offset, gradient, slots, h)
            weighted = offset * offset * variances[:, None, :, None]
            loss = (weighted[0] + weighted[1]) / 2
            return (
                offset,
                slots,
                loss,
                ops.where(2 * t >= steps, ops.maximum(highest, loss), highest),
            )

        offset = start[:, None, None, None] * ops.ones((2, len(settings), *inputs.shape[2:]))
        slots = {slot: offset * 0 + value for slot, value in optimizer.slots().items()}
        return ops.fori_loop(0, steps, step, (offset, slots, offset[0] * 0, offset[0] * 0))[2:]

    return for_inference(simulate, xla=True)


def measure(kappas: Sequence[int] = KAPPAS, trials: int = 100) -> pd.DataFrame:
    """The best rate of each optimizer, among the settings for which every trial converged."""
    start, rows = np.random.default_rng(0).normal(size=2).astype("float32"), []
    grids = {title: list(itertools.product(*grid[1:])) for title, grid in GRIDS.items()}
    simulators = {title: simulator(GRIDS[title][0], grid) for title, grid in grids.items()}
    for kappa in kappas:
        inputs, variances = draw_inputs(kappa, trials)
        steps, first = len(inputs), start**2 @ variances / 2
        # Of one length for every kappa, so that each optimizer compiles once.
        padded = np.pad(inputs, [(0, 5 * max(kappas) - steps), (0, 0), (0, 0), (0, 0)])
        arguments = [ops.convert_to_tensor(x) for x in (start, padded, variances, np.int32(steps))]
        for title, simulate in simulators.items():
            last, highest = map(ops.convert_to_numpy, simulate(*arguments))
            converged = np.all((highest <= first[:, None]) & np.isfinite(last), axis=-1)
            losses = np.where(converged[..., None], last, np.inf).mean(axis=-1, dtype="float64")
            for i, distribution in enumerate(DISTRIBUTIONS):
                best = int(np.argmin(losses[:, i]))
                loss = max(losses[best, i], FLOOR)
                rate = (np.log(first[i]) - np.log(loss)) / steps
                rows.append((distribution, title, kappa, *grids[title][best], rate, loss == FLOOR))
    columns = [
        "distribution",
        "optimizer",
        "kappa",
        "learning_rate",
        "momentum",
        "rate",
        "at_floor",
    ]
    return pd.DataFrame(rows, columns=columns)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """1 / rate grows as kappa to this power: 1 for plain SGD, and 0.5 with full acceleration."""

    def exponent(rows: pd.DataFrame) -> float:
        return -np.polyfit(np.log(rows.kappa), np.log(rows.rate), 1)[0]

    groups = table.groupby(["distribution", "optimizer"], sort=False)
    exponents = groups[["kappa", "rate"]].apply(exponent).mask(groups.at_floor.any())
    summary = {"exponent": exponents, "last 1/rate": 1 / groups.rate.last()}
    return pd.DataFrame(summary | {"kappas at the floor": groups.at_floor.sum()}).sort_index()


def draw(table: pd.DataFrame) -> Figure:
    figure, grid = panels(len(DISTRIBUTIONS), columns=3)
    for axes, (title, rows) in zip(grid, table.groupby("distribution", sort=False), strict=True):
        for optimizer, own in rows.groupby("optimizer", sort=False):
            (line,) = axes.loglog(own.kappa, 1 / own.rate, marker="o", label=optimizer)
            floored = own[own.at_floor]
            axes.plot(floored.kappa, 1 / floored.rate, "wo", markeredgecolor=line.get_color())
        axes.set(title=title, xlabel="kappa", ylabel="1 / rate (hollow: upper bound)")
    grid[0].legend()
    return figure
