import doctest
import importlib
import pkgutil

import keras
import numpy as np
import pytest

import keras_demon

MODULES = [module.name for module in pkgutil.walk_packages(keras_demon.__path__, "keras_demon.")]


@pytest.mark.parametrize("name", [name for name in MODULES if ".backends" not in name])
def test_examples(name):
    runner, x = doctest.DocTestRunner(), np.linspace(-1, 1, 64, dtype="float32").reshape(32, 2)
    for example in doctest.DocTestFinder().find(importlib.import_module(name)):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        example.globs = {"keras": keras, "keras_demon": keras_demon, "model": model}
        example.globs |= {"x": x, "y": x[:, :1]}
        runner.run(example)
    assert runner.failures == 0


@pytest.mark.parametrize("name", keras_demon.names())
def test_every_optimizer_has_an_example(name):
    assert ">>>" in type(keras_demon.get(name)).__doc__
