"""A Keras whose private parts have changed gets a clear error, and moves no weight."""

import sys

import keras
import pytest

import keras_demon
from tests.keras_demon.support import arrays, assert_close, numbers, tensors, variables

pytestmark = pytest.mark.every_backend
Stock = keras.optimizers.Optimizer


def assert_refused(name):
    weights = variables(arrays(0))
    with pytest.raises(RuntimeError, match=f"does not support Keras .*{name}`"):
        keras_demon.Adam(use_ema=True).apply(tensors(arrays(1)), weights)
    assert_close(numbers(weights), arrays(0), tolerance=0)


@pytest.mark.parametrize(
    "name", ["_check_variables_are_known", "_get_variable_index", "_use_weight_decay"]
)
def test_a_method_is_gone(name, monkeypatch):
    monkeypatch.delattr(next(cls for cls in Stock.mro() if name in vars(cls)), name)
    assert_refused(name)


@pytest.mark.parametrize("name", ["_trainable_variables", "_model_variables_moving_average"])
def test_a_list_is_in_another_order(name, monkeypatch):
    def build(self, weights, stock=Stock.build):
        stock(self, weights)
        getattr(self, name).reverse()

    monkeypatch.setattr(Stock, "build", build)
    assert_refused(name)


def test_weights_are_numbered_in_another_way(monkeypatch):
    stock = Stock._get_variable_index
    monkeypatch.setattr(Stock, "_get_variable_index", lambda self, x: stock(self, x) - 1)
    assert_refused("_get_variable_index")


@pytest.mark.backend("torch")
def test_a_module_has_moved(monkeypatch):
    monkeypatch.delitem(sys.modules, "keras.src.backend.common.stateless_scope")
    assert_refused("stateless_scope")


@pytest.mark.backend("torch")
def test_a_variable_keeps_its_value_elsewhere(monkeypatch):
    monkeypatch.setattr(keras.Variable, "value", property(lambda self: self._value.clone()))
    assert_refused("_value")
