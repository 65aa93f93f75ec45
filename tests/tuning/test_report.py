import csv
import os
import shutil
import subprocess
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

import keras_demon
from tests.tuning.support import FIT, X, Y, network
from tuning import report, results, settings, storage
from tuning.loop.descriptions import describe
from tuning.report import code, figures, standings
from tuning.settings import optimizers


def run(optimizer, test, seed=0, validation=None, **changes):
    """A finished run of mnist-vae at the paper's settings, with any of them changed."""
    given = {"problem": "mnist-vae", "optimizer": optimizer, "epochs": 50} | changes
    chosen, _ = settings.resolve({key: settings.check(key, x) for key, x in given.items()})
    curve = [150.0, 140.0, test]
    return results.Run(
        status=results.DIVERGED if test is None else results.COMPLETED,
        validation=validation or test,
        test=test,
        metric="loss",
        maximize=False,
        settings=chosen,
        seed=seed,
        curves={"train": curve, "test": curve, "learning_rate": [1e-3] * 3, "momentum": [0.9] * 3},
    )


def seeds(optimizer, scores, **changes):
    return [run(optimizer, score, seed, **changes) for seed, score in enumerate(scores)]


def contest(runs):
    (only,) = standings.contests(results.Results("x", runs, None))
    return only


def store(folder, runs, missing=0):
    keys = [storage.digest([each.settings, each.seed]) for each in runs]
    for key, each in zip(keys, runs, strict=True):
        results.write_run(results.run_path(folder, key), each)
    results.write_search(folder, "my search", keys + [f"later{i}" for i in range(missing)])
    return folder


def test_the_table_ranks_marks_ties_and_quotes_the_paper():
    # Against the best, t = 1.22 and 3.67 on 4 degrees of freedom; 5% is at 2.78.
    runs = seeds("demon-adam", [133, 134, 135]) + seeds("adam", [134, 135, 136])
    runs += seeds("sgdm", [136, 137, 138]) + seeds("qhm", [140]) + seeds("padam", [130, None])
    table = contest(runs).table().set_index("method")
    assert table.verdict.to_dict() == {
        "Demon Adam, delay 0.75": "best",
        "Adam": "tied within noise",
        "SGDM + step": "behind",
        "QHM + step": "too few seeds to tell",
        "Padam": "diverged",
    }
    assert table.loc["Adam", ["test", "test sd", "published"]].tolist() == [135, 1, 136.28]
    assert table.published.tolist()[::2] == [134.46, 140.28, 137.37]


def test_validation_alone_chooses_a_methods_configuration():
    lucky = run("adam", 100, validation=140, learning_rate=0.01)
    assert contest([lucky, run("adam", 137, validation=136)]).table().test.tolist() == [137]


@pytest.mark.parametrize("change", [{"limit": 500}, {"shortened": True}])
def test_a_shortened_or_subsampled_run_gets_no_published_figure(tmp_path, change):
    page = report.write(store(tmp_path, [replace(run("adam", 137), **change)])).read_text()
    assert "136.28" not in page
    assert "No published figure" in page


def test_heat_maps_hold_the_best_score_of_each_cell_and_mark_divergence():
    runs = [
        run("adam", 137, learning_rate=0.001),
        run("adam", 139, learning_rate=0.001, beta_2=0.9),
        run("adam", None, learning_rate=0.1),
        run("adam", 138, learning_rate=0.001, momentum=0.95),
    ]
    grid = figures.score_grid(contest(runs).entries[0])
    np.testing.assert_equal(grid.to_numpy(), [[137, np.inf], [138, np.nan]])
    (axes,) = figures.heat_maps(contest(runs)).axes
    outlier = [*runs, run("adam", 1e9, learning_rate=0.1, momentum=0.95)]
    colours = figures.heat_maps(contest(outlier)).axes[0].images[0].get_array().compressed()
    np.testing.assert_allclose(colours, [100 / 3, 200 / 3, 100])
    assert [text.get_text() for text in axes.texts] == ["137", "diverged", "138", ""]


def test_rates_are_labelled_with_plain_numbers():
    runs = [run("adam", 130 + i, learning_rate=10.0**-i) for i in range(2, 5)]
    (axes,) = figures.rates(contest(runs)).axes
    assert {"0.01", "0.001"} <= {label.get_text() for label in axes.get_xticklabels()}


def test_curves_go_by_step_and_by_second():
    runs = [replace(x, steps=30, epoch_seconds=[1, 2, 4]) for x in seeds("adam", [134, 136])]
    by_step, by_second, _ = (axes.lines[0] for axes in figures.curves(contest(runs)).axes)
    assert by_step.get_xydata().tolist() == [[10, 150], [20, 140], [30, 135]]
    assert by_second.get_xdata().tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("mean", "spread", "text"),
    [(0.28512, 0.0043, "0.285 ± 0.004"), (136.283, 0.18, "136.28 ± 0.18"), (414.7, 52, "415 ± 52")],
)
def test_scores_are_rounded_to_their_noise(mean, spread, text):
    assert standings.rounded(mean, spread) == text


@pytest.mark.parametrize("name", ["demon-adam", "sgdm", "aggmo", "adamw", "padam", "demon-soap"])
def test_the_code_makes_the_optimizer_that_ran(name):
    ran = describe(optimizers.make(run(name, 1).settings, total_steps=100))
    exec(code.line(replace(run(name, 1), optimizer=ran)), names := {})
    assert describe(names["optimizer"]) == ran
    assert names["fit_arguments"] == {"epochs": 50, "batch_size": 100}


@pytest.mark.every_backend
def test_a_tuners_methods_are_the_optimizers_that_ran_and_its_code_runs(make):
    def build(hp):
        rate = hp.Choice("optimizer", [0.01])  # Its name says nothing.
        cosine = keras.optimizers.schedules.CosineDecay(rate, 4)
        kinds = {
            "a": lambda: keras_demon.DemonAdam(rate, delay=0.5),
            "b": lambda: keras.optimizers.AdamW(cosine),
            "c": lambda: keras.optimizers.SGD(lambda: rate),
        }
        return network(kinds[hp.Choice("kind", list(kinds))]())

    tuner = make(build)
    tuner.search(X, Y, **FIT)
    made = {}
    for entry in contest(results.read(tuner.folder).runs).entries:
        exec(code.line(entry.best.runs[0]), made.setdefault(entry.method.title, {}))
    assert made.keys() == {"Demon Adam, delay 0.5", "Keras AdamW + cosine", "Keras SGD + function"}
    assert made["Demon Adam, delay 0.5"]["optimizer"].total_steps == 8
    assert float(made["Keras AdamW + cosine"]["optimizer"].learning_rate) == pytest.approx(0.01)
    assert made["Keras SGD + function"]["hyperparameters"] == {
        "epochs": 2,
        "optimizer": 0.01,
        "kind": "c",
    }


def test_the_code_keeps_an_option_whose_default_differs_between_optimizers():
    ran = describe(keras_demon.Muon(nesterov=False, matrices={"head": 1}))
    exec(code.line(replace(run("adam", 1), optimizer=ran)), names := {})
    assert describe(names["optimizer"]) == ran


def test_a_folder_cannot_put_code_in_the_code():
    evil = {"module": "keras", "class_name": "x;exit()", "config": {}}
    for optimizer in (evil, evil | {"class_name": "SGD", "config": {"a=exit(),b": 1}}):
        assert "exit" not in code.line(replace(run("adam", 1), optimizer=optimizer))


def test_only_seeds_are_averaged_and_test_data_never_selects():
    def trained(test, seed=0, rate=1e-3, **fields):
        return replace(run("adam", test, seed, learning_rate=rate), validation=None, **fields)

    runs = [trained(None, rate=1.0), trained(140), trained(142, 1), trained(142, 1)]
    runs += [trained(139, rate=1e-4), trained(540, limit=200), trained(150, inputs="other")]
    full, smoke = standings.contests(results.Results("x", runs, None))
    assert [(x.best.mean("test"), len(x.best.runs)) for x in full.entries] == [
        (139, 1),
        (141, 2),
        (150, 1),
        (None, 1),
    ]
    assert smoke.table().test.tolist() == [540]


def test_users_text_stays_text(tmp_path):
    name = '=1+<script>$\\frac$ & "x"|_'
    own = replace(run("adam", 3), settings={"optimizer": name}, test=None, metric="<b>$x^$")
    page = report.write(store(tmp_path, [own])).read_text()
    files = tmp_path / "report"
    assert "<script>" not in page and "<b>" not in page
    assert next(csv.DictReader((files / "my-search.csv").open()))["method"] == f"'{name}"
    assert r"\$\textbackslash frac\$ \&" in (files / "my-search.tex").read_text()
    assert r"\<script\>" in (files / "my-search.md").read_text()


def test_a_search_with_no_finished_run_has_a_page(tmp_path):
    assert "0 of 3 runs" in report.write(store(tmp_path, [], missing=3)).read_text()
    assert "diverged" in report.write(store(tmp_path, [run("adam", None)])).read_text()


def test_a_folder_of_train_runs_is_one_report(tmp_path):
    for each in seeds("adam", [136, 138]):
        results.write_run(tmp_path / str(each.seed) / results.RESULT, each)
    report.write(tmp_path)
    assert pd.read_csv(tmp_path / "report/mnist-vae-50-epochs.csv").test.tolist() == [137]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_stands_alone_in_a_browser(tmp_path):
    runs = seeds("demon-adam", [133, 134]) + seeds("adam", [136, 137])
    page = report.write(store(tmp_path / "runs", runs, missing=2)).read_text()
    probe = "onload = () => document.title = [...document.images].map(x => x.naturalWidth > 0)"
    (tmp_path / "alone.html").write_text(f"{page}<script>{probe}</script>")
    flags = "--headless --disable-gpu --disable-background-networking --disable-component-update"
    flags += " --no-first-run --disable-sync --disable-quic --no-proxy-server"
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--dump-dom", (tmp_path / "alone.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert "<title>true,true,true</title>" in shown
    assert "4 of 6 runs" in shown and "<td>133.5 ± 0.7</td>" in shown
