"""The climb on scores that are formulas, so that the best is known."""

import math

import keras_tuner
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tuning.oracles.test_oracles import drive, started
from tuning.errors import UsageError
from tuning.oracles.climb import SHARE, ClimbOracle, Ladder, climb_rate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")
RATES, MOMENTA = [0.003, 0.01, 0.03, 0.1, 0.3], [0.9, 0.95, 0.97]


def climbed(score, direction="min", **keywords):
    """The best full run's values, and the cost of all runs, counted in full ones."""
    journal = started(ClimbOracle(keras_tuner.Objective("loss", direction), **keywords), score)
    tried = drive(journal, score)
    best = journal.best_trials(1)[0].hyperparameters.values
    assert SHARE not in best
    return best, sum(values.get(SHARE, 1) for values in tried)


def bowl(hp, rate, best):
    """A short run likes a rate half as large again, and ten times the best diverges."""
    short = SHARE in hp.values
    return math.inf if rate > 11 * best else 1 + short + math.log10(rate / best / 1.5**short) ** 2


def test_the_ladder_goes_on_past_both_ends():
    rungs = [Ladder([0.001, 0.003, 0.01]).rate(rung) for rung in range(-4, 5)]
    assert rungs == [3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(rung=st.integers(-8, 8), sign=st.sampled_from([1, -1]))
def test_it_finds_a_rate_far_outside_its_ladder(rung, sign):
    wanted = Ladder(RATES).rate(rung)
    best, _ = climbed(
        lambda hp: sign * bowl(hp, hp.Choice("lr", RATES), wanted), "min" if sign > 0 else "max"
    )
    assert best["lr"] == wanted


@pytest.mark.parametrize("effective", [0.1, 0.3, 1.0])
def test_it_ends_at_a_grids_best_on_a_third_of_its_steps(effective):
    def score(hp):
        rate, momentum = hp.Choice("learning_rate", RATES), hp.Choice("momentum", MOMENTA)
        return bowl(hp, rate / (1 - momentum), effective) + abs(momentum - 0.95)

    best, cost = climbed(score)
    assert best["momentum"] == 0.95
    assert best["learning_rate"] / 0.05 == pytest.approx(effective)
    assert cost <= 15 / 3


def test_other_axes_and_those_that_a_choice_brings():
    def score(hp):
        extra, dropout = 0.5, hp.Float("dropout", 0, 0.4)
        if hp.Choice("kind", ["plain", "deep"]) == "deep":
            with hp.conditional_scope("kind", ["deep"]):
                extra = abs(hp.Int("layers", 1, 3) - 3) / 10
        overfit = dropout if SHARE in hp.values else abs(dropout - 0.2)
        return bowl(hp, hp.Float("step", 1e-4, 1e-2, sampling="log"), 0.003) + extra + overfit

    best, _ = climbed(score, rate="step")
    assert best == {"dropout": pytest.approx(0.2, 1e-3), "kind": "deep", "layers": 3, "step": 0.003}


def test_a_space_with_no_rate_is_refused():
    with pytest.raises(UsageError, match="hyperparameter for the learning rate"):
        climbed(lambda hp: hp.Int("units", 1, 3))


@pytest.mark.parametrize(("only", "expected"), [(0.1, 0.1), (1e-5, 1e-5), (None, 1e-3)])
def test_on_exact_ties_it_looks_both_ways_and_else_stays(only, expected):
    def score(points):
        return [0.1 if point["lr"] == only else 0.9 for point in points]

    assert climb_rate(score, {}, "lr", Ladder([1e-3])) == {"lr": expected}


def test_it_walks_down_past_long_runs_that_were_wrecked():
    short, full = {0.1: 0.6, 0.03: 0.68, 0.3: 0.65}, {0.1: 1.1, 0.03: 1.3, 0.01: 0.4, 0.003: 0.3}

    def score(points):
        return [(short if SHARE in point else full).get(point["lr"], 0.9) for point in points]

    assert climb_rate(score, {}, "lr", Ladder([0.1])) == {"lr": 0.003}
