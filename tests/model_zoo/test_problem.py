import subprocess
import sys

import keras
import numpy as np
import pytest

import model_zoo
from model_zoo import DataError, Problem, Splits


def numbers(count=50):
    x = np.arange(count, dtype="float32")[:, None]
    return x, np.arange(count) % 2


def own_problem(**changes):
    fields = {
        "name": "own",
        "parameters": 4,
        "batch_size": 5,
        "epochs": (1,),
        "metric": "error",
        "data": lambda data_dir: Splits(train=numbers(), test=numbers(7)),
        "model": lambda splits, size: keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    }
    return Problem(**fields | changes)


def test_listing_and_loading_files_import_no_framework(write):
    folder = write("cifar10").parent
    write("treebank")
    script = (
        "import sys, model_zoo\n"
        "problems = [model_zoo.get(name) for name in model_zoo.names()]\n"
        "model_zoo.get('cifar10-resnet20').load(sys.argv[1])\n"
        "model_zoo.get('span-parser').load(sys.argv[1])\n"
        "print(len(problems), {'keras', 'tensorflow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "12 set()\n"
    )


def test_look_up():
    assert model_zoo.get("MNIST_VAE").name == "mnist-vae"
    with pytest.raises(ValueError, match="Did you mean 'cifar10-resnet20'"):
        model_zoo.get("cifar10-resnet")


def test_holdout_is_the_last_tenth_whatever_the_limit():
    problem = own_problem()
    assert problem.load().validation is None
    splits = problem.load(holdout=True)
    assert splits.train[0].ravel().tolist() == list(range(45))
    assert splits.validation[0].ravel().tolist() == list(range(45, 50))
    limited = problem.load(holdout=True, limit=3)
    assert limited.validation[0].ravel().tolist() == [45, 46, 47]
    assert len(limited.train[1]) == len(limited.test[1]) == 3


def test_holdout_keeps_an_official_validation_split():
    official = Splits(train=numbers(), validation=numbers(3), test=numbers(7))
    splits = own_problem(data=lambda _: official).load(holdout=True)
    assert (len(splits.train[1]), len(splits.validation[1])) == (50, 3)


@pytest.mark.every_backend
def test_error_is_the_percentage_misclassified():
    problem = own_problem()
    splits = problem.load()
    model = problem.build("sgd", splits)
    model.set_weights([np.array([[0.0, 1.0]]), np.array([0.0, -4.5])])
    # Predicts 0 0 0 0 0 1 1 for the labels 0 1 0 1 0 1 0.
    assert problem.evaluate(model, splits.test) == pytest.approx(300 / 7)
    model.set_weights([np.full((1, 2), np.nan), np.zeros(2)])
    assert np.isnan(problem.evaluate(model, splits.test))


def test_evaluate_traces_once():
    traces = []

    class Spy(keras.layers.Dense):
        def call(self, x):
            traces.append(x.shape)
            return super().call(x)

    problem = own_problem(model=lambda *_: keras.Sequential([keras.Input((1,)), Spy(2)]))
    model = problem.build("sgd", problem.load())
    problem.evaluate(model, numbers(250))
    traces.clear()
    problem.evaluate(model, numbers(250))
    assert not traces


def test_misuse_is_named(tmp_path):
    problem = own_problem(shuffle=False)
    for arguments in ({"limit": 0}, {"limit": 2.5}, {"batch_size": -1}):
        with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be an integer"):
            problem.load(**arguments)
    splits = problem.load()
    with pytest.raises(ValueError, match="ordered for batches of 5"):
        problem.build("sgd", splits, batch_size=10)
    with pytest.raises(ValueError, match="holdout=True"):
        problem.evaluate(None, splits.validation)
    with pytest.raises(ValueError, match="no final step to take samples"):
        problem.check_finish(samples=3)
    assert problem.finish(None, splits, tmp_path) == {}
    with pytest.raises(DataError, match="from 1 training example"):
        Splits(train=numbers(1), test=numbers()).hold_out()
