"""The manual's code runs, page by page, and its links lead somewhere."""

import re
from unittest import mock

import keras
import numpy as np
import pytest
import sklearn.datasets

import keras_demon
from tests.keras_demon.support import ROOT, finish, start_cluster
from tests.model_zoo import formats
from tuning import comparison, grids

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))]
DISTRIBUTION = "docs/distribution.md"
# A reader can paste these into an empty file. The others assume what `GIVEN` makes.
COMPLETE = ["README.md", *(f"docs/{x}.md" for x in ("compare", "recipes", "tuning", "zoo"))]
GIVEN = """import keras, keras_demon, numpy as np
x = np.linspace(-1, 1, 64, dtype='float32').reshape(32, 2)
y = x[:, :1]
"""
MODEL = "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"
DIGITS = 40  # With a fifth held out, an epoch is one batch.


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language="python", marker=""):
    """Each with the page's own line numbers, for tracebacks."""
    text, pattern = text_of(page), rf"(?:<!-- test: (\w+) -->\n)?```{language}\n(.*?)```"
    found = (x for x in re.finditer(pattern, text, re.DOTALL) if (x[1] or "") == marker)
    return ["\n" * text.count("\n", 0, x.start(2)) + x[2] for x in found]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page in a folder with a little data, and forgets whatever it has registered."""
    digits = sklearn.datasets.load_digits(return_X_y=True)
    few = tuple(np.array(each[:DIGITS]) for each in digits)
    monkeypatch.setattr(sklearn.datasets, "load_digits", lambda return_X_y: few)
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_: pytest.fail(f"It needs {host}."))
    monkeypatch.chdir(tmp_path)
    (mnist := tmp_path / "data" / "mnist").mkdir(parents=True)
    formats.idx(mnist, formats.random_images((28, 28, 1), 10))

    def run(page, marker=""):
        names = {"__name__": "__main__"}
        exec("" if page in COMPLETE else GIVEN + MODEL, names)
        chosen = blocks(page, marker=marker)
        assert chosen
        for block in chosen:
            exec(compile(block, ROOT / page, "exec"), names)

    registries = keras_demon.registry._BY_NAME, keras.saving.get_custom_objects()
    with mock.patch.dict(registries[0]), mock.patch.dict(registries[1]):
        yield run


@pytest.mark.filterwarnings("ignore:.*mnist")
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x) and x != DISTRIBUTION])
@pytest.mark.parametrize(
    "backends",
    [  # torch compiles nothing, so it is the quickest.
        pytest.param("torch", marks=pytest.mark.backend("torch")),
        pytest.param("others", marks=[pytest.mark.backend("tensorflow", "jax"), pytest.mark.slow]),
    ],
)
def test_page(run, page, backends):
    run(page)


def test_the_mirrored_examples(run, monkeypatch):
    import tensorflow as tf

    constructor = tf.distribute.MirroredStrategy.__init__
    monkeypatch.setattr(constructor, "__defaults__", (["CPU:0", "CPU:1"], None))
    run(DISTRIBUTION)


@pytest.mark.backend("jax")
def test_the_jax_example(run):
    run(DISTRIBUTION, "jax")


@pytest.mark.long
def test_the_workers_example(tmp_path):
    start = f"import os\nos.chdir({str(tmp_path)!r})\n{GIVEN}"
    (code,) = blocks(DISTRIBUTION, marker="workers")
    (script := tmp_path / "page.py").write_text(f"{start}{code}print('the end')", encoding="utf-8")
    assert finish(*start_cluster(script)).count("the end") == 2


def test_no_block_has_a_marker_that_nothing_runs():
    marked = {(x, y) for x in PAGES for y in re.findall(r"<!-- test: (\w+) -->", text_of(x))}
    assert marked == {(DISTRIBUTION, "jax"), (DISTRIBUTION, "workers")}


def test_the_grid_file_has_the_size_that_the_page_gives(tmp_path):
    (grid,) = blocks("docs/tuning.md", "toml")
    (path := tmp_path / "grid.toml").write_text(grid, encoding="utf-8")
    assert len(grids.read(path).configurations()) == 12 + 18


def test_the_page_names_the_default_methods_of_compare():
    (sentence,) = re.findall(r"The default methods are (.*?)\.", text_of("docs/compare.md"), re.S)
    assert tuple(re.findall("`(.*?)`", sentence)) == comparison.DEFAULTS


def anchors(path):
    headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose, broken = re.sub("```.*?```", "", text_of(page), flags=re.DOTALL), []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert not broken
