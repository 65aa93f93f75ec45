"""`keras.distribution` on four logical devices gives the weights that one device gives."""

import keras
import pytest
from keras import distribution

import keras_demon
from tests.keras_demon import stand_ins
from tests.keras_demon.support import assert_close, every_class, fit, small_model

pytestmark = pytest.mark.backend("jax")


def data_parallel():
    return distribution.DataParallel(devices=distribution.list_devices("cpu"))


def model_parallel():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices("cpu"))
    layouts = distribution.LayoutMap(mesh)
    layouts[".*embeddings"] = ("model", None)
    layouts[".*dense0/kernel"] = ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def train(name, epochs=2):
    model = small_model()
    options = {"global_clipnorm": 0.1, "gradient_accumulation_steps": 3, "use_ema": True}
    model.compile(keras_demon.get(name, learning_rate=0.01, weight_decay=0.5, **options), "mse")
    fit(model, epochs, callbacks=[keras_demon.FitHorizon()])
    return model


@every_class
def test_data_and_model_parallelism(name):
    alone = train(name).get_weights()
    for make in (data_parallel, model_parallel):
        with make().scope():
            model = train(name)
        assert_close(model.get_weights(), alone)
    state = model.optimizer.state
    for block in state.blocks:
        (index,) = block.indices
        for slot in (*block.slots.values(), block.accumulator):
            if slot.shape == state.weights[index].shape:
                assert slot.value.sharding == state.weights[index].value.sharding
            else:
                assert slot.value.sharding.is_fully_replicated
    assert state.blocks[0].accumulator.value.addressable_shards[0].data.shape == (700, 3)


def test_sharded_state_resumes_on_one_device(tmp_path):
    with model_parallel().scope():
        sharded = train("demon-adam", epochs=1)
        sharded.save(tmp_path / "run.keras")
        fit(sharded, epochs=1)
    resumed = keras.saving.load_model(tmp_path / "run.keras")
    fit(resumed, epochs=1)
    assert_close(resumed.get_weights(), sharded.get_weights())


@pytest.mark.parametrize("cls", [stand_ins.Whitened, stand_ins.Averaging])
def test_slots_of_other_shapes_and_evaluation_weights_are_sharded_rightly(cls):
    def weights():
        model = small_model()
        model.compile(cls(0.1), "mse")
        fit(model)
        return model.get_weights()

    alone = weights()
    with model_parallel().scope():
        assert_close(weights(), alone)
