"""What a GPU needs of every optimizer, checked from a CPU."""

import contextlib

import keras
import numpy as np
import pytest
from keras import ops

import keras_demon
from tests import gpu_probes
from tests.keras_demon import reference
from tests.keras_demon.support import (
    BACKEND,
    CLASS_NAMES,
    arrays,
    assert_close,
    each_class,
    every_class,
    examples,
    gradient_batches,
    numbers,
    small_model,
    variables,
)

if BACKEND == "tensorflow":
    import tensorflow as tf

    from tests.keras_demon.distribution.training import mirrored

ARGUMENTS = {"learning_rate": 0.01, "total_steps": 8, "weight_decay": 0.1}
OPTIONS = {
    "plain": {},
    "clipped and averaged": {"global_clipnorm": 9, "use_ema": True, "ema_overwrite_frequency": 2},
    "accumulated": {"clipnorm": 9, "gradient_accumulation_steps": 2},
    "loss scaled": {"clipvalue": 9, "rate_multipliers": {"1": 0.5}},
}


def with_options(test):
    """All options for one optimizer. Each other has one in CI, and the rest are slow."""

    def marks(name, has_its_turn):
        if name == "demon-adam":
            return []
        return pytest.mark.long("tensorflow", "jax") if has_its_turn else pytest.mark.slow

    cases = [
        pytest.param(name, options, marks=marks(name, j == i % len(OPTIONS)))
        for i, name in enumerate(CLASS_NAMES)
        for j, options in enumerate(OPTIONS)
    ]
    return pytest.mark.parametrize(("name", "options"), cases)(test)


def make(name, options, **arguments):
    optimizer = keras_demon.get(name, **ARGUMENTS | OPTIONS[options] | arguments)
    wraps = options == "loss scaled"
    return keras.optimizers.LossScaleOptimizer(optimizer, 4.0) if wraps else optimizer


def replica_step(strategy, name, options, **arguments):
    with strategy.scope():
        model, optimizer = (
            small_model(constraint=keras.constraints.NonNeg()),
            make(name, options, **arguments),
        )
        optimizer.build(model.trainable_variables)

    def step(x):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(model(x)))
        gradients = tape.gradient(loss, model.trainable_variables)
        assert isinstance(gradients[0], tf.IndexedSlices)
        optimizer.apply(gradients, model.trainable_variables)

    return step


def branches(name, options, replicas=1):
    """Accumulation's spares all calls but one the sum and the update. SOAP has one for its refresh,
    and in it one for its first basis, for each shape of matrix."""
    return (options == "accumulated") + name.endswith("soap") * replicas * 2 * shapes(options)


def shapes(options):
    """The small model has two, and a rate multiplier keeps equal ones apart."""
    return 3 if options == "loss scaled" else 2


def check_graph(strategy, name, options, **arguments):
    step = replica_step(strategy, name, options, **arguments)
    traced = tf.function(lambda x: strategy.run(step, (x,)), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((None, 2), "int32")).graph
    expected = branches(name, options, strategy.num_replicas_in_sync)
    assert len(gpu_probes.branches_on_a_device_value(graph)) == expected
    if not gpu_probes.knows_gpu_kernels():
        pytest.skip("needs a build of TensorFlow with CUDA")
    assert gpu_probes.ops_without_a_gpu_kernel(graph) == {}


@with_options
def test_the_replica_step_has_gpu_kernels_and_no_branch(name, options):
    check_graph(mirrored(2), name, options)


def test_large_weights_make_a_branch_on_a_cpu_alone(monkeypatch):
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", 4000)
    with pytest.raises(AssertionError):
        check_graph(mirrored(2), "demon-adam", "plain")
    with gpu_probes.as_if_on_a_gpu():
        check_graph(mirrored(2), "demon-adam", "plain")


@with_options
def test_so_has_a_step_on_one_device_without_xla(name, options):
    check_graph(tf.distribute.get_strategy(), name, options, jit_compile=False)


@with_options
def test_the_compiled_replica_step_has_one_collective_for_all_gradients(name, options, monkeypatch):
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", 4000)
    strategy = mirrored(2)
    hlo = gpu_probes.replica_hlo(
        strategy, replica_step(strategy, name, options), tf.ones((4, 2), "int32")
    )
    assert gpu_probes.collectives(hlo) == 1 + (options == "loss scaled")
    assert gpu_probes.instructions(hlo, "conditional") == branches(name, options)


@pytest.mark.every_backend
@with_options
def test_after_the_first_epoch_nothing_compiles_and_no_step_reads_on_the_host(name, options):
    model, stack, steady = small_model(), contextlib.ExitStack(), contextlib.ExitStack()
    model.compile(
        make(name, options, total_steps=None, weight_decay=keras_demon.schedules.Cosine(0.1)), "mse"
    )
    seen = {}

    class Watch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                seen["compiled"] = stack.enter_context(gpu_probes.compilations())

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 2:
                stack.close()

        def on_train_batch_end(self, batch, logs=None):
            # Where steps may be skipped, FitHorizon looks at the clock before batch 1, 5, 21...
            if batch == 1 and seen:
                seen["reads"] = steady.enter_context(gpu_probes.host_reads("keras_demon"))
            elif batch == 4:
                steady.close()

    with stack:
        callbacks = [keras_demon.FitHorizon(), Watch()]
        # A short last batch and validation each cost a compilation, whatever the optimizer.
        count, validation = (38, examples(8)) if options == "plain" else (40, None)
        model.fit(*examples(count), 8, 3, 0, callbacks, validation_data=validation)
    assert seen["compiled"] == []
    # torch has no way to skip a step but to ask whether it overflowed.
    assert len(seen["reads"]) == 3 * (options == "loss scaled" and BACKEND == "torch"), seen[
        "reads"
    ]


@pytest.mark.backend("torch")
@each_class
def test_torch_launches_no_more_operations_than_stock_keras(name):
    def operations(optimizer):
        shapes = [(64,)] * 20 + [(100, 100)] * 10
        weights, gradients = variables(arrays(0, shapes)), [ops.ones(shape) for shape in shapes]
        for _ in range(2):
            with gpu_probes.torch_operations() as names:
                optimizer.apply(gradients, weights)
        return names

    ours = operations(keras_demon.get(name, total_steps=9))
    # YellowFin measures each gradient, and Padam picks one of two powers for each weight.
    allowance = {"yellowfin": 220, "padam": 15}.get(name, 0)
    # The one works out its average's weight on the device, and the other each weight's idle rows.
    allowance += {"schedule-free-adamw": 60, "lazy-adam": 900}.get(name, 0)
    stock = keras.optimizers.Muon() if name.endswith("muon") else keras.optimizers.Adam()
    assert len(ours) <= len(operations(stock)) + allowance, ours


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("name", "copies"), [("demon-sgd", 0), ("demon-adam", 2), ("amsgrad", 2), ("qhadam", 2)]
)
def test_torch_frees_each_intermediate_result_once_it_is_spent(name, copies):
    """Adam needs two at once, a root and a quotient."""
    shapes = [(100, 100)]
    weights, gradients = variables(arrays(0, shapes)), [ops.ones(*shapes)]
    optimizer = keras_demon.get(name, total_steps=9)
    optimizer.apply(gradients, weights)
    with gpu_probes.torch_results_held(*shapes) as held:
        optimizer.apply(gradients, weights)
    assert max(held) == copies


def on_device(index, values):
    """On torch, the only other device of a machine without a GPU holds no numbers."""
    if BACKEND == "jax":
        import jax

        device = [jax.devices()[0], *jax.devices("cpu")[1:]][index]
        return [keras.Variable(jax.device_put(x, device)) for x in values]
    with keras.device({"torch": "meta" if index else "cpu"}.get(BACKEND, f"cpu:{index}")):
        return variables(values)


@pytest.mark.every_backend
@every_class
@pytest.mark.parametrize("places", [(0, 1), (1, 1), (1, 2)], ids=str)
@pytest.mark.long("tensorflow", "jax")
def test_weights_on_other_devices_than_the_optimizer(name, places, monkeypatch):
    options = {"global_clipnorm": 30, "gradient_accumulation_steps": 2, "use_ema": True}
    arguments = ARGUMENTS | (options if places == (1, 2) else {})
    if BACKEND == "torch" and (name in ("yellowfin", "schedule-free-adamw") or places == (1, 2)):
        # These need numbers from the other device, so the CPU stands in under a second name.
        places = (0, 0)
        site_of = lambda _, v: "cpu:0" if v.name == "w0" and v.trainable else "cpu"  # noqa: E731
        monkeypatch.setattr("keras_demon.backends.torch.TorchBackend.site_of", site_of)
    start, batches = arrays(0), gradient_batches(4)
    weights = on_device(places[0], start[:9]) + on_device(places[1], start[9:])
    sites = [str(weight.value.device) for weight in weights]
    optimizer = keras_demon.get(name, **arguments)
    for batch in batches:
        gradients = on_device(places[0], batch[:9]) + on_device(places[1], batch[9:])
        optimizer.apply([gradient.value for gradient in gradients], weights)
    assert [str(weight.value.device) for weight in weights] == sites
    for block in optimizer.state.blocks:
        assert {str(slot.value.device) for slot in block.slots.values()} <= {
            sites[block.indices[0]]
        }
    *_, expected = reference.trajectory(name, start, batches, **arguments)
    if readable := [i for i, site in enumerate(sites) if site != "meta"]:
        assert_close(numbers(weights[i] for i in readable), [expected[i] for i in readable])


@pytest.mark.parametrize("arguments", [{}, {"global_clipnorm": 0.1, "use_ema": True}])
def test_fit_with_an_embedding_on_another_device(arguments):
    def train(device):
        with tf.device(device):
            table = keras.layers.Embedding(1400, 3, embeddings_initializer="ones")
            table.build()
        head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(np.c_[1:7] / 9))
        model = keras.Sequential(
            [keras.Input((2,), dtype="int32"), table, keras.layers.Flatten(), head]
        )
        model.compile(keras_demon.DemonAdam(0.01, total_steps=4, **arguments), "mse")
        model.fit(*examples(), 8, verbose=0, shuffle=False)
        return model.get_weights()

    assert_close(train("CPU:1"), train("CPU:0"))
