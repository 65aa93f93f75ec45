"""What every problem must do."""

from dataclasses import replace

import keras
import numpy as np
import pytest

import model_zoo
from model_zoo.models import ncsn, refinenet

pytestmark = pytest.mark.filterwarnings("ignore:This copy")

PUBLISHED = {
    "cifar10-resnet20": 273_066,
    "tinyimagenet-resnet56": 870_056,
    "cifar100-vgg16": 15_038_116,
    "stl10-wrn16-8": 10_961_370,
    "ptb-lstm": 19_775_200,
    "fmnist-capsnet": 8_215_568,
    "mnist-vae": 1_133_844,
    "cifar10-ncsn": 30_117_635,
    "cifar10-vgg-bn": 14_991_946,
}
# Left to the slow run: these are made of the same layers as another problem.
SLOW = {
    "cifar100-vgg16",
    "tinyimagenet-resnet56",
    "cifar10-vgg-bn",
    "stl10-wrn16-8",
    "ptb-lstm",
    "generative-parser",
}
# These take long to compile, and torch compiles nothing.
SLOW |= {
    "jax": {"cifar10-ncsn", "span-parser", "cifar10-resnet20", "fmnist-capsnet"},
    "tensorflow": {"cifar10-ncsn", "span-parser"},
}.get(keras.config.backend(), set())


def trainable(model):
    return sum(np.prod(weight.shape) for weight in model.trainable_weights)


def values(model):
    return [keras.ops.convert_to_numpy(variable).copy() for variable in model.variables]


def small_splits(problem, write):
    return problem.load(write(problem.data.name).parent, limit=4, batch_size=2, holdout=True)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_parameter_counts(name, write):
    problem = model_zoo.get(name)
    splits = replace(small_splits(problem, write), vocabularies={"tokens": ("",) * 10_000})
    assert trainable(problem.build("sgd", splits)) == problem.parameters == PUBLISHED[name]


@pytest.mark.parametrize("name", ["war-and-peace-lstm", "span-parser", "generative-parser"])
def test_parameter_counts_that_depend_on_the_data(name, real):
    problem = model_zoo.get(name)
    splits = problem.load(real("gum" if "parser" in name else "war_and_peace"))
    size = {key: len(symbols) for key, symbols in splits.vocabularies.items()}

    def lstm(inputs, units):
        return 4 * units * (inputs + units + 1)

    if name == "span-parser":
        heads = (4 * 800 + 1) * 200 + (3 * 800 + 1) * 200 + 201 * (2 + size["labels"])
        expected = 50 * size["words"] + 20 * size["tags"] + heads
        expected += 2 * lstm(70, 200) + 2 * lstm(400, 200)
    elif name == "generative-parser":
        expected = size["tokens"] * (500 + 501) + 3 * lstm(500, 500)
    else:
        expected = 87 * (64 + 129) + lstm(64, 128) + lstm(128, 128)
    assert trainable(problem.build("sgd", splits)) == problem.parameters == expected


@pytest.mark.every_backend
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else [])
        for name in model_zoo.names()
    ],
)
@pytest.mark.long("tensorflow")
def test_trains_evaluates_without_side_effects_and_reloads(name, write, tmp_path):
    problem = model_zoo.get(name)
    if name == "cifar10-ncsn":
        problem = replace(problem, model=lambda *_: ncsn.around(refinenet.refinenet(filters=2)))
    splits = small_splits(problem, write)
    keras.utils.set_random_seed(0)
    model = problem.build(keras.optimizers.SGD(1e-3, **problem.clipping), splits, batch_size=2)
    start = values(model)
    model.fit(*splits.train, batch_size=2, shuffle=problem.shuffle, verbose=0)
    trained = values(model)
    assert all(np.isfinite(value).all() for value in trained)
    # Not all: a bias before batch norm has no gradient, and tiny ones are lost to rounding.
    assert np.mean([(a != b).any() for a, b in zip(start, trained, strict=True)]) > 0.25

    metric = problem.evaluate(model, splits.validation)
    assert problem.evaluate(model, splits.validation) == metric
    np.testing.assert_equal(values(model), trained)

    model.save(tmp_path / "model.keras")
    loaded = model_zoo.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert int(loaded.optimizer.iterations.numpy()) == 2
    assert problem.evaluate(loaded, splits.validation) == pytest.approx(metric)


@pytest.mark.parametrize(
    ("name", "coefficient", "penalised"),
    [
        ("cifar10-resnet20", 1e-4, ["Conv2D"]),
        ("cifar100-vgg16", 5e-4, ["Conv2D", "Dense"]),
        ("cifar10-vgg-bn", 2.5e-4, ["Conv2D", "Dense"]),
        ("stl10-wrn16-8", 2.5e-4, ["Conv2D", "Dense"]),
    ],
)
def test_a_classifier_loses_cross_entropy_plus_l2(name, coefficient, penalised, write):
    problem = model_zoo.get(name)
    splits = small_splits(problem, write)
    model = problem.build("sgd", splits)
    x, y = (array[:2] for array in splits.test)
    logits = model(x)
    kernels = [layer.kernel.numpy() for layer in model.layers if type(layer).__name__ in penalised]
    penalty = coefficient * sum(np.square(kernel, dtype=float).sum() for kernel in kernels)
    entropy = np.mean(np.log(np.exp(logits).sum(axis=1)) - np.array(logits)[[0, 1], y])
    assert float(model.compute_loss(x, y, logits)) == pytest.approx(entropy + penalty, rel=1e-4)


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_one_seed_gives_one_result(write):
    problem = model_zoo.get("mnist-vae")
    splits = small_splits(problem, write)

    def run(seed):
        keras.utils.set_random_seed(seed)
        model = problem.build("sgd", splits, jit_compile=False)
        return float(model.train_on_batch(*splits.train))

    assert run(1) == run(1) != run(2)
