"""Every optimizer's steps, against the NumPy reference."""

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import schedules
from tests.keras_demon import reference
from tests.keras_demon.support import (
    BACKEND,
    CLASS_NAMES,
    SHAPES,
    arrays,
    as_sparse,
    assert_close,
    every_class,
    every_name,
    gradient_batches,
    numbers,
    run,
    small_model,
    tensors,
    variables,
)

pytestmark = pytest.mark.every_backend
COMMON = {"learning_rate": 0.01, "total_steps": 8}


def check(name, steps=10, batches=None, **arguments):
    arguments = COMMON | arguments
    batches = batches or gradient_batches(steps)
    ours = run(keras_demon.get(name, **arguments), variables(arrays(0)), batches)
    assert_close(ours, reference.trajectory(name, arrays(0), batches, **arguments))


def test_every_exported_optimizer_has_a_name_and_a_reference():
    exported = [getattr(keras_demon, name) for name in keras_demon.__all__]
    classes = {x for x in exported if isinstance(x, type) and issubclass(x, keras_demon.Optimizer)}
    named = {type(keras_demon.get(name)) for name in keras_demon.names()}
    assert named == classes - {keras_demon.Optimizer}
    assert set(reference.RULES) == set(keras_demon.names())


@every_name
def test_100_steps_match_the_reference(name):
    check(name, steps=100, total_steps=90, learning_rate=1e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("demon-sgd", {"momentum": 0.95, "delay": 0.5, "nesterov": True}),
        ("demon-sgd", {"momentum": 0.5, "final_momentum": -0.5}),
        ("demon-adam", {"delay": 0.75, "final_beta_1": -0.3, "amsgrad": True, "beta_2": 0.5}),
        ("demon-adam", {"bias_correction": False, "epsilon": 1e-3, "learning_rate": 1e-3}),
        ("demon-soap", {"delay": 0.5, "amsgrad": True, "beta_2": 0.5}),
        ("demon-muon", {"delay": 0, "final_beta_1": -0.3}),
        ("muon", {"nesterov": False, "ns_steps": 4}),
        ("qhadam", {"nu_1": 0.5, "nu_2": 0.6}),
        ("aggmo", {"betas": [0.5]}),
        ("padam", {"partial": 0.4}),
        ("padam", {"partial": 0.25}),
        ("padam", {"partial": 0.0625}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
        ("yellowfin", {"beta": 0.8, "window": 3, "momentum": 0.5}),
        ("sgdw", {"scale_weight_decay": False}),
    ],
)
def test_a_rules_own_options(name, arguments):
    check(name, **arguments)


@every_class
@pytest.mark.parametrize(
    "arguments",
    [
        {"clipnorm": 1.5, "loss_scale_factor": 2.0},
        {"clipvalue": 0.5, "use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
        {"global_clipnorm": 30, "gradient_accumulation_steps": 2, "weight_decay": 0.5},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_keras_arguments(name, arguments):
    check(name, **arguments)


@every_class
def test_exclusions_constraints_and_missing_gradients(name):
    arguments = COMMON | {"weight_decay": 0.5}
    weights, optimizer = variables(arrays(0)), keras_demon.get(name, **arguments)
    optimizer.exclude_from_weight_decay(var_list=[weights[1]], var_names=["w10"])
    weights[3].constraint = keras.constraints.NonNeg()
    batches = gradient_batches(6)
    for step in (1, 4):
        batches[step][0] = batches[step][10] = None
    with pytest.warns(UserWarning, match="Gradients do not exist .*w0"):
        ours = list(run(optimizer, weights, batches))
    constraints = {3: lambda w: np.maximum(w, 0)}
    expected = reference.trajectory(name, arrays(0), batches, {1, 10}, constraints, **arguments)
    assert_close(ours, expected)


@every_class
def test_every_hyperparameter_takes_a_schedule(name):
    constants = keras_demon.get(name).hyperparameters
    ours, theirs = {"learning_rate": 0.01}, {"learning_rate": 0.01}
    if name != "yellowfin":  # Its reference tunes them itself.
        for key in ("learning_rate", "momentum", "beta_1", "nu", "partial", "rho"):
            if key in constants and not constants[key].is_scheduled:
                start = 0.01 if key == "learning_rate" else 0.4
                ours[key] = schedules.Linear(start, start / 2)
                theirs[key] = lambda t, start=start: start * (1 - min(t, 8) / 16)
    ours["weight_decay"] = schedules.Join([1.0, 0.1], [0.5])
    theirs["weight_decay"] = lambda t: 1.0 if t < 4 else 0.1
    batches = gradient_batches(10)
    assert_close(
        run(keras_demon.get(name, total_steps=8, **ours), variables(arrays(0)), batches),
        reference.trajectory(name, arrays(0), batches, total_steps=8, **theirs),
    )


@every_class
def test_sparse_gradients_equal_dense_ones(name):
    rows, batches, sparse = np.array([0, 2, 2, 5]), gradient_batches(3), []
    for batch in batches:
        sparse.append(tensors(batch))
        for i in (0, 10):  # One that is packed, and one that is not.
            slices = batch[i][:4].copy()
            batch[i][:] = 0
            np.add.at(batch[i], rows, slices)
            sparse[-1][i] = as_sparse(rows, slices, SHAPES[i])
    weights, optimizer = variables(arrays(0)), keras_demon.get(name, **COMMON)
    for gradients in sparse:
        optimizer.apply(gradients, weights)
    *_, expected = reference.trajectory(name, arrays(0), batches, **COMMON)
    assert_close(numbers(weights), expected)


@every_class
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3)])
def test_half_precision_weights_are_updated_in_float32(name, dtype, tolerance):
    # Gradients whose squares are 0 in float16, on weights small enough to show each step.
    weights = variables([x * 1e-3 for x in arrays(0)], dtype)
    batches = [numbers(variables([g * 1e-4 for g in b], dtype)) for b in gradient_batches(3)]
    optimizer, start = keras_demon.get(name, **COMMON), numbers(weights)
    for batch in batches:
        optimizer.apply([keras.ops.cast(np.float32(g), dtype) for g in batch], weights)
    *_, expected = reference.trajectory(name, start, batches, **COMMON)
    scale = max(np.abs(x).max() for x in expected)
    assert_close([x / scale for x in numbers(weights)], [x / scale for x in expected], tolerance)
    assert {x.dtype.name for x in optimizer.slots_of(weights[0]).values()} <= {"float32"}


@pytest.fixture
def allow_float64():
    if not hasattr(keras.config, "x64_mode"):
        pytest.skip("needs the float64 mode of Keras 3.16")
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    yield
    keras.config.set_floatx("float32")
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_explicit_x64_dtypes", "warn")  # Keras sets it, but never back.
    keras.config.set_x64_mode(before)


@every_class
@pytest.mark.parametrize(("floatx", "tolerance"), [("float64", 1e-11), ("float32", 1e-5)])
def test_float64_weights(allow_float64, name, floatx, tolerance):
    keras.config.set_floatx(floatx)  # The precision of the hyperparameters.
    start, batches = arrays(0, dtype="float64"), gradient_batches(4, dtype="float64")
    ours = run(keras_demon.get(name, **COMMON), variables(start), batches)
    assert_close(ours, reference.trajectory(name, start, batches, **COMMON), tolerance)


@every_class
def test_reset_and_new_values_equal_a_new_optimizer(name):
    used, weights = keras_demon.get(name, **COMMON), variables(arrays(0))
    list(run(used, weights, gradient_batches(3)))
    changed = {"learning_rate": 0.02, "total_steps": 3}
    used.take_hyperparameters(keras_demon.get(name, **changed))
    used.reset()
    for weight, value in zip(weights, arrays(0), strict=True):
        weight.assign(value)
    batches = gradient_batches(4)
    assert_close(
        run(used, weights, batches), reference.trajectory(name, arrays(0), batches, **changed)
    )


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.long("jax")
def test_float8_scales_are_overwritten_as_stock_keras_does(accumulation):
    def steps(kind):
        weights = variables(arrays(0))
        weights[1].overwrite_with_gradient = True
        optimizer = kind(0.1, 0.9, clipnorm=1.0, gradient_accumulation_steps=accumulation)
        return list(run(optimizer, weights, gradient_batches(4)))

    assert_close(steps(keras_demon.SGD), steps(keras.optimizers.SGD))


def test_several_keras_schedules_an_empty_weight_and_one_gradient_for_two_weights():
    shapes = [(2,)] * 8 + [(0, 3)]
    constant = keras.optimizers.schedules.PiecewiseConstantDecay
    values = {"learning_rate": 0.1, "epsilon": 0.01, "beta_1": 0.5}
    optimizer = keras_demon.Adam(**{name: constant([9], [x, x]) for name, x in values.items()})
    weights, batch = variables(arrays(0, shapes)), arrays(1, shapes)
    gradients = tensors(batch)
    batch[1], gradients[1] = batch[0], gradients[0]
    for _ in range(2):
        optimizer.apply(gradients, weights)
    *_, expected = reference.trajectory("adam", arrays(0, shapes), [batch] * 2, **values)
    assert_close(numbers(weights), expected)


@every_class
def test_rate_multipliers(name):
    arguments, batches = COMMON | {"weight_decay": 0.5}, gradient_batches(4)
    optimizer = keras_demon.get(name, rate_multipliers={"w1$": 0, "w[13]": 3}, **arguments)
    multipliers = {1: 0, 3: 3, 10: 3}
    expected = reference.trajectory(name, arrays(0), batches, multipliers=multipliers, **arguments)
    assert_close(run(optimizer, variables(arrays(0)), batches), expected)


HUGE_OPTIONS = [
    ("padam", {"partial": 0}),
    ("padam", {"partial": 0.25}),
    ("padam", {"partial": 0.5}),
    ("qhadam", {"nu_2": 0}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
    ("demon-adam", {"amsgrad": True, "clipnorm": 1}),
    ("adagrad", {"learning_rate": 2}),
    ("yellowfin", {"beta": 0.5, "window": 2}),
]


@pytest.mark.parametrize(("name", "arguments"), [*((x, {}) for x in CLASS_NAMES), *HUGE_OPTIONS])
def test_a_huge_finite_gradient_leaves_the_weights_finite(name, arguments):
    """Keras's Adam does on torch. Each run has random signs and sizes, up to the largest float."""
    generator, weights = np.random.default_rng(0), variables(arrays(0, [(200,)]))
    optimizer = keras_demon.get(name, total_steps=9, **arguments)
    for lowest in (-20, 18, 38):
        optimizer.reset()
        weights[0].assign(np.ones(200, "float32"))
        sizes = 10 ** generator.uniform(lowest, 38.5, (6, 1, 200))
        sizes[generator.integers(6)] = 10.0 ** generator.integers(-20, 1)
        batches = (sizes * generator.choice([-1, 1], sizes.shape)).astype("float32")
        assert np.isfinite(list(run(optimizer, weights, batches))).all()


@pytest.mark.parametrize("window", [1, 3])
def test_the_count_never_wraps(window):
    """With a constant gradient and no momentum left, each update moves by the rate."""
    weight = keras.Variable(0.0)
    optimizer = keras_demon.DemonSGD(
        1, total_steps=9, gradient_accumulation_steps=window if window > 1 else None
    )
    optimizer.build([weight])
    optimizer.clock.move_to(5)
    optimizer.clock.calls.assign(2**31 - 2)  # A multiple of 3.
    for _ in range(9):
        optimizer.apply([keras.ops.ones(())], [weight])
        assert int(optimizer.clock.calls.numpy()) >= 2**31 - 3
    assert (optimizer.momentum, weight.numpy()) == (0, -9 / window)


def test_the_argument_of_tensorflow_addons_searches_whole_paths():
    model = small_model()
    patterns = ["dense1", "bias:0", "embeddings$"]
    optimizer = keras_demon.AdamW(0.5, 1, exclude_from_weight_decay=patterns)
    optimizer = keras_demon.AdamW.from_config(optimizer.get_config())
    before = model.get_weights()
    optimizer.apply([0 * x for x in tensors(before)], model.weights)
    shares = [1, 0.5, 1, 1, 1, 0.5, 1, 0.5, 1]
    assert_close(model.get_weights(), [share * x for share, x in zip(shares, before, strict=True)])
    with pytest.raises(ValueError, match="exclude_from_weight_decay='bias'"):
        keras_demon.AdamW(exclude_from_weight_decay="bias")
