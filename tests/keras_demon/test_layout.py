"""Imports point one way, those inside functions too, and no optimizer hides from mypy."""

import ast
import graphlib
import re

import pytest

from tests.keras_demon.support import ROOT

pytestmark = pytest.mark.backend("torch")  # Any one would do.


def imports_in(package):
    """From each module to those of `package` that it imports."""
    files = (ROOT / package).rglob("*.py")
    paths = {
        ".".join(x.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): x
        for x in files
    }

    def targets(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        wanted = (f"{node.module}.{alias.name}" for alias in node.names)
        return [name if name in paths else node.module for name in wanted]

    def imported(path):
        nodes = (
            x
            for x in ast.walk(ast.parse(path.read_text()))
            if isinstance(x, ast.Import | ast.ImportFrom)
        )
        return {name for node in nodes for name in targets(node) if name in paths}

    return {name: imported(path) for name, path in paths.items()}


@pytest.mark.parametrize("package", ["keras_demon", "model_zoo", "tuning"])
def test_there_is_no_circle(package):
    graph = imports_in(package)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize("package", ["keras_demon", "model_zoo"])
def test_tuning_is_imported_by_neither_package_beneath_it(package):
    for path in (ROOT / package).rglob("*.py"):
        assert not re.search(r"^ *(from|import) tuning\b", path.read_text(), re.MULTILINE), path


def test_the_contract_imports_no_machinery_and_the_machinery_no_optimizer():
    graph = imports_in("keras_demon")
    assert graph["keras_demon.rule"] == {"keras_demon.tensors"}
    for name, imported in graph.items():
        if re.match(r"keras_demon\.(update|backends|hyperparameters|saving)", name):
            assert "keras_demon.optimizer" not in imported


def test_no_optimizer_is_typed_as_any():
    for path in (ROOT / "keras_demon").rglob("*.py"):
        assert not re.search(r"optimizer: Any", path.read_text()), path
