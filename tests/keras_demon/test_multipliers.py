"""Multipliers of the rate. Their arithmetic, for every rule, is in the conformance suite."""

import json

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import layerwise_decay
from tests import gpu_probes
from tests.keras_demon.support import assert_close, fit, small_model

pytestmark = pytest.mark.every_backend


def resolved(optimizer, model):
    optimizer.build(model.trainable_variables)
    return [optimizer.rate_multiplier_of(weight) for weight in model.trainable_weights]


def test_layerwise_decay_trains_as_one_stock_optimizer_for_each_layer():
    ours, theirs = small_model(), small_model()
    ours.compile(keras_demon.AdamW(0.01, 0.5, rate_multipliers=layerwise_decay(ours, 0.5)), "mse")
    names = ["head", "dense2", "dense1", "dense0", "embedding"]
    routes = {f".*{x}/.*": keras.optimizers.AdamW(0.01 / 2**i, 0.5) for i, x in enumerate(names)}
    # Stock Adam goes wrong where a row recurs in a sparse gradient, so the table is ours there too.
    routes[".*embedding/.*"] = keras_demon.AdamW(0.01 / 16, 0.5)
    unused = keras.optimizers.SGD()
    theirs.compile(
        keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(unused, routes)), "mse"
    )
    for model in (ours, theirs):
        fit(model, epochs=1)
    assert_close(ours.get_weights(), theirs.get_weights())


def test_depth_goes_through_nested_models_and_counts_a_norm_with_its_layer():
    layers = keras.layers
    backbone = keras.Sequential([layers.Dense(2), layers.LayerNormalization(), layers.Dense(2)])
    model = keras.Sequential([keras.Input((2,)), backbone, layers.Dropout(0.1), layers.Dense(1)])
    by_model = keras_demon.SGD(rate_multipliers=layerwise_decay(model, 0.5))
    assert resolved(by_model, model) == [0.25] * 4 + [0.5] * 2 + [1] * 2
    by_list = keras_demon.SGD(rate_multipliers=layerwise_decay([backbone, model.layers[-1]], 0.1))
    assert resolved(by_list, model) == [0.1] * 6 + [1] * 2


def test_the_first_match_counts_and_a_copy_of_an_unbuilt_optimizer_keeps_them():
    model = small_model()
    given = [("dense1/bias", 0), (model.layers[3], 2), (model.weights[0], 3), ("bias", 4)]
    model.compile(keras_demon.SGD(rate_multipliers=given), "mse")
    model.optimizer.exclude_from_weight_decay([model.weights[1]])
    clone = keras.models.clone_model(model)
    for each in (model, clone):
        assert resolved(each.optimizer, each) == [3, 1, 4, 2, 0, 1, 4, 1, 4]
        assert [b.indices for b in each.optimizer.state.blocks if not b.kind.decays] == [[1]]


def test_they_are_run_time_values():
    def make(model, multiplier):
        return keras_demon.SGD(0.1, 0.9, rate_multipliers={model.layers[-1]: multiplier})

    used, fresh = small_model(), small_model()
    used.compile(make(used, 0.0), "mse")
    fresh.compile(make(fresh, 3.0), "mse")
    fit(used, epochs=1)
    assert_close(used.get_weights()[-2:], fresh.get_weights()[-2:], tolerance=0)
    assert used.optimizer.signature() == fresh.optimizer.signature()
    assert used.optimizer.signature() != keras_demon.SGD(0.1, 0.9).signature()
    used.optimizer.take_hyperparameters(fresh.optimizer)
    used.optimizer.reset()
    used.set_weights(fresh.get_weights())
    with gpu_probes.compilations() as compiled:
        fit(used, epochs=1)
    fit(fresh, epochs=1)
    assert not compiled
    assert_close(used.get_weights(), fresh.get_weights(), tolerance=0)


def test_saving_keeps_them_also_when_changed_or_frozen(tmp_path):
    def compiled(factor):
        model = small_model()
        model.compile(keras_demon.SGD(rate_multipliers=layerwise_decay(model, factor)), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    model, same, other = compiled(0.5), compiled(0.5), compiled(0.25)
    model.optimizer.set_rate_multipliers({"kernel": 2, model.layers[0]: 7})
    json.dumps(model.optimizer.get_config())
    model.save_weights(tmp_path / "a.weights.h5")
    same.load_weights(tmp_path / "a.weights.h5")
    assert resolved(same.optimizer, same) == [7] + [2, 1] * 4
    with pytest.warns(UserWarning, match="another run, with rate_multipliers"):
        other.load_weights(tmp_path / "a.weights.h5")
    assert resolved(other.optimizer, other)[0] == 0.25**4

    for frozen in (False, True):
        same.layers[2].trainable = not frozen
        same.save(tmp_path / "a.keras")
        loaded = keras.saving.load_model(tmp_path / "a.keras")
        assert resolved(loaded.optimizer, loaded) == [7] + [2, 1] * (4 - frozen)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: {"haed": 2}, "'haed' in `rate_multipliers` matches no weight.*embedding"),
        (lambda: {"(": 2}, "regular expressions"),
        (lambda: {"head": -1}, "rate_multipliers=-1"),
        (lambda: {3: 1}, "must be a pattern, a layer or a weight"),
        (lambda: 0.5, "rate_multipliers=0.5"),
        (lambda: {keras.layers.Dense(1): 1}, "has no weights yet"),
        (lambda: [(keras.Variable(np.ones(2)), 1)], "belong to another model"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        keras_demon.SGD(rate_multipliers=given()).build(small_model().weights)


def test_they_cannot_be_added_to_a_built_optimizer():
    optimizer = keras_demon.SGD()
    assert set(resolved(optimizer, small_model())) == {1}
    with pytest.raises(TypeError, match=r"rate_multipliers=\{\}"):
        optimizer.set_rate_multipliers({"head": 2})


def test_weights_that_share_a_path_are_told_apart_or_refused():
    weights = [keras.Variable(1.0, name="same") for _ in range(2)]
    optimizer = keras_demon.SGD(rate_multipliers=[(weights[1], 2)])
    with pytest.raises(ValueError, match="several weights here have the path same"):
        keras_demon.SGD.from_config(optimizer.get_config()).build(weights)
    optimizer.build(weights)
    copy = keras_demon.SGD.from_config(optimizer.get_config())
    copy.build(weights)
    assert list(map(copy.rate_multiplier_of, weights)) == [1, 2]
