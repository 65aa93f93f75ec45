import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import model_zoo
from benchmarks import results_page
from tests.tuning import toy
from tuning import results
from tuning.errors import UsageError
from tuning.reproduction import cells, table, verdicts
from tuning.reproduction.verdicts import Sample
from tuning.results.methods import Method


def cell(name):
    (found,) = [x for x in cells.cells() if x.name == f"mnist-vae, 50 epochs, {name}"]
    return found


ADAM = cell("Adam, 2020 post")  # 136.28 ± 0.18, so the margin is 0.68.


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([136.1, 136.3, 136.5, 136.2, 136.4], "reproduced"),
        ([136.28], "inconclusive"),
        ([130, 142, 136, 133, 140], "inconclusive"),
        ([136.8, 136.9, 137.0, 137.1, 137.0], "inconclusive"),
        ([138.1, 138.3, 138.2], "different"),
        ([136.2, 136.3, None], "inconclusive"),
        ([None, None], "different"),
    ],
)
def test_noise_never_counts_as_a_reproduction(scores, expected):
    assert verdicts.verdict(scores, ADAM) == expected


def test_a_published_divergence_is_reproduced_by_one():
    diverged = ADAM._replace(mean=math.inf, std=None)
    found = [verdicts.verdict(x, diverged) for x in ([None, None], [140, 141], [None])]
    assert found == ["reproduced", "different", "inconclusive"]


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_is_welchs(seed):
    random = np.random.default_rng(seed)
    one, other = random.normal(size=3), 4 * random.normal(size=6)
    expected = stats.ttest_ind(one, other, equal_var=False).confidence_interval(0.9)
    assert verdicts.interval(Sample.of(one), Sample.of(other), 0.9) == pytest.approx(expected)


def test_the_order_of_the_methods():
    def order(adam, amsgrad):
        return verdicts.order([(ADAM, adam), (cell("AMSGrad, 2020 post"), amsgrad)])

    assert "order holds" in order([1, 2, 1], [7, 8, 7])
    assert "not contradicted" in order([1, 9, 1], [7, 1, 7])
    assert order([7, 8, 7], [1, 2, 1]).endswith("reverse 1: Adam and AMSGrad.")
    assert order([1], [7]) is None


def test_every_published_cell_has_settings_to_run():
    assert len({each.name for each in cells.cells()}) == len(cells.cells())
    for each in cells.cells():
        candidates = [settings for settings, _ in each.candidates()]
        assert len(candidates) == 1 if each.is_printed else candidates, each.name
        for settings in candidates:
            assert (settings["problem"], settings["epochs"]) == (each.problem, each.epochs)
            assert Method.of_settings(settings)[:4] == each.method[:4], each.name


@pytest.fixture
def small_paper(monkeypatch):
    """The toy problem under mnist-vae's name, with one printed cell and one that needs tuning."""
    problem = replace(toy.plain, name="mnist-vae", epochs=(2,), metric="loss")
    monkeypatch.setattr(model_zoo, "get", lambda name: problem)
    monkeypatch.setitem(cells.TRAINING_EXAMPLES, "mnist-vae", 80)
    monkeypatch.setattr("tuning.cli.campaign.MEASURE_SECONDS", 0)
    printed = ADAM._replace(epochs=2, given="learning_rate=0.01")
    tuned = printed._replace(method=Method("sgd"), is_printed=False, grids=("x",), source="v4")
    monkeypatch.setattr(cells, "cells", lambda: [tuned, printed])
    rates = [tuned._replace(is_printed=True, given=f"learning_rate={x}") for x in (1e-6, 0.05, 1e6)]
    grid = {(2, tuned.method): [each.candidates()[0] for each in rates]}
    monkeypatch.setattr(cells, "_configurations", lambda *_: grid)


@pytest.mark.usefixtures("small_paper")
def test_reproduce_tunes_what_is_not_printed_resumes_and_ends_in_the_table(
    command, tmp_path, trained, interrupt
):
    run = ("reproduce", "mnist-vae", "--seeds", 2, "--also", "demon-adam", "--out", tmp_path / "r")
    assert "9 runs, 3 of them to find settings" in command(*run, "--dry-run").out
    assert not trained and not (tmp_path / "r").exists()
    interrupt(5)
    assert command(*run).code != 0
    done = command(*run)
    assert done.code == 0 and "2 done already, 7 to go" in done.out
    assert "136.28 ± 0.18" in done.out and "different" in done.out

    runs = results.read(tmp_path / "r").runs
    assert {x.settings["optimizer"] for x in runs if x.holdout} == {"sgd"}
    assert {(x.limit, x.steps_per_epoch) for x in runs if not x.holdout} == {(80, 5)}
    rows = table.runs_of(tmp_path / "r")
    assert rows.groupby("method").seed.apply(list).to_dict().popitem()[1] == [0, 1]
    assert rows[rows.method == "SGD"].learning_rate.tolist() == [0.05, 0.05]
    assert len(rows) == 6


@pytest.mark.usefixtures("small_paper")
def test_reproduce_takes_only_the_optimizers_that_are_named(command, tmp_path):
    run = ("reproduce", "mnist-vae", "--seeds", 1, "--out", tmp_path / "r", "--only")
    refused = command(*run, "qhm")
    assert refused.code == 2 and "is of qhm, only of adam, sgd" in refused.err
    assert command(*run, "adam").code == 0
    assert table.runs_of(tmp_path / "r").method.tolist() == ["Adam"]


def test_only_a_reproduction_enters_the_results_page(tmp_path):
    results.write_search(tmp_path, "demon-mnist-vae", [])
    with pytest.raises(UsageError, match="not written by `keras-demon reproduce`"):
        results_page.main([tmp_path])


def test_the_results_page_is_up_to_date():
    text = (results_page.DOCS / "results.md").read_text(encoding="utf-8")
    assert "## mnist-vae, 50 epochs" in text
    assert results_page.page(text, pd.read_csv(results_page.DOCS / "results.csv")) == text
