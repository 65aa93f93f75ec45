"""Several logical devices give the weights that one device gives."""

import itertools

import keras
import numpy as np
import pytest

import keras_demon
from tests.keras_demon.support import BACKEND, CLASS_NAMES, assert_close, examples, fit, small_model

if BACKEND != "tensorflow":
    pytest.skip("tf.distribute needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from tests.keras_demon.distribution.training import (
    OPTIONS,
    NoMergeCall,
    by_fit,
    by_loop,
    copies,
    mirrored,
    on_one_device,
    prepare,
)

SLOW = pytest.mark.slow
Mirrored = tf.distribute.MirroredStrategy
SETUPS = [
    (by_fit, 2, Mirrored),
    (by_loop, 4, Mirrored),
    (by_loop, 2, NoMergeCall),
    (by_fit, 4, Mirrored),
    (by_loop, 2, Mirrored),
    (by_fit, 4, NoMergeCall),
]


# The default run has each option with and without `merge_call`, and each kind of rule.
QUICK = {("demon-adam", j, k) for j in range(3) for k in (2, 4 * bool(j))}
QUICK |= {("yellowfin", 1, 4), ("demon-sgd", 2, 1)}


def matrix():
    for name, (j, options), (k, setup) in itertools.product(
        CLASS_NAMES, enumerate(OPTIONS), enumerate(SETUPS)
    ):
        quick = (name, j, k) in QUICK
        driver, count, kind = setup
        label = f"{name}-{options}-{driver.__name__}-{count}-{kind.__name__}"
        yield pytest.param(name, options, *setup, id=label, marks=[] if quick else SLOW)


@pytest.mark.parametrize(("name", "options", "driver", "count", "kind"), list(matrix()))
def test_every_device_has_the_weights_of_one_device(name, options, driver, count, kind):
    strategy = mirrored(count, kind)
    held = copies(strategy, driver(strategy, name, options))
    assert_close(held, [on_one_device(driver, name, options)] * count)


@pytest.mark.parametrize("options", [pytest.param("clipnorm", marks=SLOW), "accumulation"])
def test_eager_strategy_run(options):
    model = by_loop(mirrored(2), "demon-sgd", options, wrap=lambda step: step)
    assert_close(model.get_weights(), on_one_device(by_loop, "demon-sgd", options))


@pytest.mark.parametrize("kind", [Mirrored, NoMergeCall])
def test_large_weights_in_programs_of_their_own(kind, monkeypatch):
    alone, strategy = on_one_device(by_loop, "demon-adam", None), mirrored(2, kind)
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", 4000)
    assert_close(copies(strategy, by_loop(strategy, "demon-adam", None)), [alone] * 2)


def test_one_device_strategy():
    model = by_fit(tf.distribute.OneDeviceStrategy("CPU:1"), "demon-sgd", "clipnorm")
    assert_close(model.get_weights(), on_one_device(by_fit, "demon-sgd", "clipnorm"))


def test_apply_outside_strategy_run_takes_the_gradient_once():
    strategy = mirrored(2)
    model, before = prepare(strategy, "sgd", None), small_model().get_weights()
    model.optimizer.apply([tf.ones(w.shape) for w in model.weights[:3]], model.weights[:3])
    assert_close([x[:3] for x in copies(strategy, model)], [[w - 0.01 for w in before[:3]]] * 2)


def test_one_reduction_and_one_compiled_update_per_device_and_update():
    strategy = mirrored(2)
    model = prepare(strategy, "demon-adam", "accumulation", total_steps=4)

    def replica_step():
        model.optimizer.apply([tf.ones(w.shape) for w in model.weights], model.weights)

    graph = tf.function(lambda: strategy.run(replica_step)).get_concrete_function().graph
    definition = graph.as_graph_def()

    def collectives(nodes):
        return sum(node.op.startswith("CollectiveReduce") for node in nodes)

    functions = definition.library.function
    assert collectives(definition.node) == 0  # None outside the branch that updates.
    assert sum(collectives(function.node_def) for function in functions) == 2  # One per device.
    compiled = [f for f in functions if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b]
    assert sum(any(node.op == "Sqrt" for node in f.node_def) for f in compiled) == 2


@pytest.mark.parametrize(
    ("wrapper", "kind", "accumulation", "scale"),
    [
        (keras.optimizers.LossScaleOptimizer, Mirrored, None, 512),
        (keras.optimizers.LossScaleOptimizer, Mirrored, 2, 256),
        (keras.optimizers.LossScaleOptimizer, NoMergeCall, None, 512),
        (keras.optimizers.LossScaleOptimizer, NoMergeCall, 2, 256),
        (keras_demon.LossScaleOptimizer, Mirrored, None, 512),
    ],
)
def test_an_overflow_on_the_second_replica_touches_no_weight(wrapper, kind, accumulation, scale):
    strategy = mirrored(2, kind)
    with strategy.scope():
        weight = keras.Variable(np.ones(3, "float32"))
        inner = keras_demon.DemonSGD(0.1, total_steps=9, gradient_accumulation_steps=accumulation)
        optimizer = wrapper(inner, initial_scale=1024)
        optimizer.build([weight])

    @tf.function
    def step(values):
        strategy.run(lambda g: optimizer.apply([optimizer.scale_loss(g)], [weight]), (values,))

    def update(*by_replica):
        for _ in range(accumulation or 1):
            step(
                strategy.experimental_distribute_values_from_function(
                    lambda context: tf.fill([3], by_replica[context.replica_id_in_sync_group])
                )
            )
        return [np.array(x) for x in strategy.experimental_local_results(weight.value)]

    assert_close(update(1.0, np.inf), [np.ones(3)] * 2, tolerance=0)
    assert optimizer.dynamic_scale.numpy() == scale
    assert_close(update(1.0, 2.0), [np.full(3, 0.7)] * 2)


def test_mixed_float16_fit_stays_finite():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with mirrored(2).scope():
            model = keras.Sequential(
                [keras.Input((1,)), keras.layers.Dense(1, "linear", False, "ones")]
            )
            model.compile(keras_demon.DemonSGD(0.1), "mse")
    finally:
        keras.config.set_dtype_policy("float32")
    x = np.array([[0.1], [200], [0.1], [0.1]], "float32")  # The second replica overflows at first.
    model.fit(x, 0 * x, 2, verbose=0, shuffle=False, callbacks=[keras_demon.FitHorizon()])
    assert_close(model.get_weights(), [np.array([[1 - 0.1 * 2 * 0.01]])], tolerance=1e-4)


@pytest.mark.parametrize("inner", ["ours", "ours in a MultiOptimizer", "stock"])
def test_mixed_float16_trains_on_when_only_the_second_replica_overflows(inner):
    def make():
        if inner == "stock":
            return keras_demon.LossScaleOptimizer(keras.optimizers.SGD(0.01, 0.9))
        if inner == "ours":
            return keras_demon.SGD(0.01, 0.9)
        routes = keras.optimizers.OptimizerMap(keras_demon.SGD(0.01, 0.9), {})
        return keras.optimizers.MultiOptimizer(routes)

    keras.config.set_dtype_policy("mixed_float16")
    try:
        with mirrored(2).scope():
            model = keras.Sequential(
                [keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")]
            )
            model.compile(make(), "mse")
    finally:
        keras.config.set_dtype_policy("float32")
    batch = np.ones((2, 1), "float32"), np.array([[0.0], [30.0]], "float32")
    model.fit(tf.data.Dataset.from_tensors(batch).repeat(6), verbose=0, shuffle=False)
    # The second replica's gradient is 30, which float16 holds up to a scale of 2**11.
    assert model.optimizer.dynamic_scale.numpy() == 2**11
    assert_close(model.get_weights(), [np.array([[0.3 + 0.9 * 0.3 + 0.01 * 29.4]])], 1e-3)


@pytest.mark.parametrize("large_from", [2**20, 4000], ids=["selecting", "branching"])
@pytest.mark.long
def test_a_sum_that_is_not_finite_changes_nothing_on_any_replica(large_from, monkeypatch):
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", large_from)
    strategy = mirrored(2)
    model = prepare(strategy, "yellowfin", "clipnorm")
    optimizer, weights = model.optimizer, model.trainable_variables
    optimizer.build(weights)

    @tf.function
    def step(value):
        strategy.run(lambda: optimizer.apply([tf.fill(w.shape, value) for w in weights]))

    step(tf.constant(0.1))
    before = copies(strategy, model), keras_demon.saving.read_state(optimizer)
    step(tf.constant(np.nan))
    assert_close((copies(strategy, model), keras_demon.saving.read_state(optimizer)), before, 1e-6)


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "kind"),
    [
        (2, 1, "h5"),
        (1, 2, "tf"),
        pytest.param(2, 4, "h5", marks=SLOW),
        pytest.param(4, 2, "tf", marks=SLOW),
    ],
)
def test_state_saved_on_n_devices_resumes_on_m(tmp_path, saved_on, resumed_on, kind):
    def start(count):
        strategy = mirrored(count) if count > 1 else tf.distribute.get_strategy()
        # Four batches an epoch, so the save falls in the middle of an accumulation.
        return prepare(strategy, "demon-adam", None, total_steps=8, gradient_accumulation_steps=3)

    unbroken, first, second = start(1), start(saved_on), start(resumed_on)
    fit(unbroken, epochs=2)
    fit(first, epochs=1)
    if kind == "h5":
        first.save_weights(tmp_path / "run.weights.h5")
        second.optimizer.build(second.trainable_variables)
        second.load_weights(tmp_path / "run.weights.h5")
    else:
        path = tf.train.Checkpoint(model=first).write(str(tmp_path / "run"))
        tf.train.Checkpoint(model=second).read(path).expect_partial()
    fit(second, epochs=1)
    assert_close(second.get_weights(), unbroken.get_weights())


def test_an_unsupported_strategy_is_refused_by_name():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope(), pytest.raises(ValueError, match="CentralStorageStrategy"):
        keras_demon.DemonAdam()


@pytest.mark.parametrize("outside", ["optimizer", "model"])
def test_the_model_and_the_optimizer_must_share_a_scope(outside):
    makers = {"model": small_model, "optimizer": keras_demon.SGD}
    made = {outside: makers.pop(outside)()}
    with mirrored(2).scope():
        made |= {key: make() for key, make in makers.items()}
    made["model"].compile(made["optimizer"], "mse")
    with pytest.raises(ValueError, match=r"inside the same `with strategy\.scope"):
        made["model"].fit(*examples(), verbose=0)
