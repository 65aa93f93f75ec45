import keras
import numpy as np
import pytest

import model_zoo
from model_zoo.models import capsnet

pytestmark = pytest.mark.every_backend
to_numpy = keras.ops.convert_to_numpy


def squash(s):
    return (s @ s) / (1 + s @ s) * s / np.linalg.norm(s)


def test_routing_follows_the_papers_procedure():
    random = np.random.default_rng(0)
    primary, kernel = random.normal(size=(2, 6, 8)), random.normal(size=(6, 8, 10, 16))
    layer = capsnet.ClassCapsules()
    layer.build(primary.shape)
    layer.set_weights([kernel])
    for u, found in zip(primary, to_numpy(layer(primary)), strict=True):
        votes = [[squash(u[i]) @ kernel[i, :, j] for j in range(10)] for i in range(6)]
        b = np.zeros((6, 10))
        for _ in range(3):
            c = np.exp(b) / np.exp(b).sum(axis=1, keepdims=True)
            v = [squash(sum(c[i, j] * votes[i][j] for i in range(6))) for j in range(10)]
            b += [[votes[i][j] @ v[j] for j in range(10)] for i in range(6)]
        np.testing.assert_allclose(found, v, atol=1e-5)


def test_loss_and_masking_by_hand():
    capsules = np.zeros((1, 10, 16), "float32")
    capsules[0, 3, :2], capsules[0, 7, 0], capsules[0, 8, 0] = (0.3, 0.4), -0.7, 0.05
    label = np.array([3])
    loss = capsnet.CapsuleLoss()(capsules, label, np.ones((1, 784)), np.full((1, 784), 0.5))
    assert to_numpy(loss) == pytest.approx(0.4**2 + 0.5 * 0.6**2 + 0.0005 * 784 / 4)
    assert np.flatnonzero(to_numpy(capsnet.KeepLabelled()(capsules, label))).tolist() == [48, 49]


@pytest.mark.slow_on("jax")
def test_the_longest_capsule_is_the_prediction_whatever_the_label():
    problem = model_zoo.get("fmnist-capsnet")
    images = np.random.default_rng(0).integers(256, size=(4, 28, 28, 1), dtype="uint8")
    labels = np.array([6, 6, 6, 1], "int32")
    split = {"image": images, "label": labels}, labels
    model = problem.build("sgd", model_zoo.Splits(train=split, test=split))
    kernel = model.get_layer("encoder").layers[-1].kernel
    kernel.assign(to_numpy(kernel) * (np.arange(10) == 6)[:, None])
    assert problem.evaluate(model, split) == 25
