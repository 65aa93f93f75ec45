"""What a GPU needs of each problem's loop and evaluation, checked from a CPU."""

import functools
from dataclasses import replace
from unittest import mock

import keras
import numpy as np
import pytest

import keras_demon
import model_zoo
from model_zoo import state
from model_zoo.models import ncsn, refinenet
from model_zoo.splits import batches
from tests import gpu_probes
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays
from tuning.loop.programs import Programs

pytestmark = pytest.mark.filterwarnings("ignore:This copy")
# Their layers are those of the two CIFAR-10 classifiers, which run in CI on every backend.
ALIKE = {"stl10-wrn16-8", "tinyimagenet-resnet56", "cifar100-vgg16"}


def marks(name):
    if name in ALIKE and keras.config.backend() != "tensorflow":
        return [pytest.mark.slow]
    return [] if name == "mnist-vae" else [pytest.mark.long]


each_problem = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=marks(x)) for x in model_zoo.names()]
)


@pytest.fixture
def small(name, write, monkeypatch):
    """The problem, three batches of its data, and a function that builds it."""
    problem = model_zoo.get(name)
    if name == "cifar10-ncsn":
        problem = replace(problem, model=lambda *_: ncsn.around(refinenet.refinenet(filters=2)))
    splits = problem.load(write(problem.data.name).parent, limit=6, batch_size=2)

    for module in ("scoring", "models.brackets"):
        monkeypatch.setattr(f"model_zoo.{module}.batches", lambda split, _: batches(split, 2))

    def build(**options):
        optimizer = keras_demon.DemonSGD(1e-5, total_steps=100, **problem.clipping)
        return problem.build(optimizer, splits, batch_size=2, **options)

    return problem, splits, build


def unexpected(reads):
    """On torch, Keras reads the seed of each random draw, and the span parser a batch's length."""
    return [x for x in reads if "torch_seed_generator" not in x and " _encode:" not in x]


class Traced(Exception):
    pass


def evaluation_graph(problem, model, split):
    def trace(rehearsal, *arrays):
        tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, arrays)
        raise Traced(
            rehearsal._program.get_concrete_function(rehearsal._fixed, rehearsal._moving, tensors)
        )

    with mock.patch.object(state.Rehearsal, "start", trace), pytest.raises(Traced) as caught:
        problem.evaluate(model, split)
    return caught.value.args[0].graph


@each_problem
def test_every_operation_outside_xla_has_a_gpu_kernel(small, monkeypatch):
    if not gpu_probes.knows_gpu_kernels():
        pytest.skip("needs a build of TensorFlow with CUDA")
    problem, splits, build = small
    monkeypatch.setattr("tuning.loop.on_tensorflow.has_gpu", lambda: True)
    monkeypatch.setattr("model_zoo.backend.is_one_tensorflow_cpu", lambda: False)
    model = build()
    with gpu_probes.as_if_on_a_gpu():
        training = Loop(model, Arrays(splits.train, 2)).steps(training=True).bound[0].graph
    for graph in (training, evaluation_graph(problem, model, splits.test)):
        # The messages of assertions are constants, and stay on the host.
        assert set(gpu_probes.ops_without_a_gpu_kernel(graph)) <= {"Const"}


@each_problem
def test_replicas_compile_their_gradients_and_sum_them_once(small):
    from tests.keras_demon.distribution.training import mirrored
    from tuning.loop.mirrored import MirroredSteps

    _, splits, build = small
    strategy, feed = mirrored(2), Arrays(splits.train, 2)
    build = functools.partial(build, jit_compile="auto")
    model = build()
    model.jit_compile = True  # As on a GPU, where the model allows.
    steps = MirroredSteps(strategy, build, model, feed, True, Programs())
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, feed.sample())
    assert steps.gradients._jit_compile == model.jit_compile
    if model.jit_compile:
        hlo = gpu_probes.replica_hlo(strategy, steps._stock_step, batch, None)
        assert gpu_probes.collectives(hlo) == 1


@pytest.mark.every_backend
@each_problem
def test_after_the_first_epoch_nothing_compiles_and_no_step_reads_on_the_host(small):
    problem, splits, build = small
    loop = Loop(build(), Arrays(splits.train, 2, problem.shuffle))
    loop.fit(1)
    problem.evaluate(loop.model, splits.train)
    with gpu_probes.compilations() as compiled:
        loop.fit(2, initial_epoch=1)
        problem.evaluate(loop.model, splits.train)
    assert compiled == []

    with gpu_probes.host_reads() as reads:
        loop.steps(training=True).on_rows(np.array([[0, 1], [2, 3], [0, 1]], "int32"), 0)
    assert unexpected(reads) == []

    start, read_before = state.Rehearsal.start, []

    def watched(*arguments):
        result = start(*arguments)
        read_before.append(len(unexpected(reads)))
        return result

    with mock.patch.object(state.Rehearsal, "start", watched), gpu_probes.host_reads() as reads:
        problem.evaluate(loop.model, splits.train)
    assert len(read_before) > 1
    assert read_before[0] == read_before[-1]
