"""Two real worker processes on loopback give the weights that one device gives."""

import signal

import numpy as np
import pytest

import keras_demon
from tests.keras_demon.support import BACKEND, assert_close, finish, start_cluster

if BACKEND != "tensorflow":
    pytest.skip("tf.distribute needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from tests.keras_demon.distribution import worker
from tests.keras_demon.distribution.training import on_one_device

pytestmark = [pytest.mark.xdist_group("workers"), pytest.mark.long]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The results of all cases, and the backup of a run in which the second worker was killed."""
    folder = tmp_path_factory.mktemp("cluster")
    chief, other = start_cluster("-m", worker.__name__, folder, "train")
    try:
        output = other.communicate(timeout=900)[0]
    finally:
        other.kill()
        chief.kill()
        chief.communicate()
    assert other.returncode == -signal.SIGKILL, output[-4000:]
    return folder


def on_both(folder, label):
    return [list(np.load(folder / f"{label}-{index}.npz").values()) for index in range(2)]


@pytest.mark.parametrize("number", worker.QUICK)
def test_both_workers_have_the_weights_of_one_device(folder, number):
    assert_close(on_both(folder, number), [on_one_device(*worker.CASES[number])] * 2)


@pytest.mark.slow
def test_all_other_cases(tmp_path):
    finish(*start_cluster("-m", worker.__name__, tmp_path, "the rest"))
    for number, case in enumerate(worker.CASES):
        if number not in worker.QUICK:
            assert_close(on_both(tmp_path, number), [on_one_device(*case)] * 2)


def test_loss_scaling(folder):
    alone = worker.scaled_run(tf.distribute.get_strategy(), keras_demon.LossScaleOptimizer)
    assert_close(on_both(folder, "scaled"), [alone] * 2)


def test_a_killed_job_resumes_at_the_right_point_of_the_decay(folder):
    output = finish(*start_cluster("-m", worker.__name__, folder, "resume"))
    assert output.count("trained epochs [2, 3]") == 2
    unbroken, _ = worker.interrupted_run(tf.distribute.get_strategy())
    assert_close(on_both(folder, "resumed"), [unbroken] * 2)
    assert not list((folder / "backup").iterdir())
