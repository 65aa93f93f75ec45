import keras
import numpy as np
import pytest
from PIL import Image

import model_zoo
from model_zoo.models import inception, ncsn, refinenet

PROBLEM = model_zoo.get("cifar10-ncsn")
SIGMAS = 0.01 ** (np.arange(10) / 9)
to_numpy = keras.ops.convert_to_numpy


def gaussian_model(mean, variance, side=4):
    """NCSN around the exact score of data whose pixels are N(mean, variance)."""
    x, level = keras.Input((side, side, 3)), keras.Input((), dtype="int32")
    spread = keras.ops.take((variance + SIGMAS**2).astype("float32"), level)
    score = (mean - x) / keras.ops.reshape(spread, (-1, 1, 1, 1))
    return ncsn.around(keras.Model([x, level], score, name="score"))


@pytest.mark.every_backend
def test_the_loss_of_a_known_score():
    split = np.full((5000, 4, 4, 3), 100, "uint8"), np.zeros(5000)
    # Under the exact score, all that is left is the dequantisation noise, divided by sigma.
    exact = 48 / 2 * np.mean(1 / (12 * 256**2 * SIGMAS**2))
    assert PROBLEM.evaluate(gaussian_model(100.5 / 256, 0), split) == pytest.approx(exact, rel=0.1)
    assert PROBLEM.evaluate(gaussian_model(0, 1e9), split) == pytest.approx(48 / 2, rel=0.02)


@pytest.mark.every_backend
def test_langevin_samples_have_the_variance_that_the_recursion_gives():
    expected = 1 / 12
    for sigma in np.repeat(SIGMAS, 10):
        rate = 2e-5 * (sigma / 0.01) ** 2
        expected = (1 - rate / (0.001 + sigma**2)) ** 2 * expected + 2 * rate
    pixels = ncsn.sample(gaussian_model(0.4, 0.001), 300, batch_size=200, steps=10) / 255
    assert pixels.mean() == pytest.approx(0.4, abs=0.002)
    assert pixels.var() == pytest.approx(expected, rel=0.05)


@pytest.mark.every_backend
def test_instance_norm_plus():
    random = np.random.default_rng(0)
    x, levels = random.normal(size=(2, 3, 3, 4)).astype("float32"), np.array([7, 2])
    gain, blend, offset = tables = random.normal(size=(3, 10, 4))
    layer = refinenet.InstanceNormPlus()
    layer.build(x.shape, levels.shape)
    layer.set_weights(list(tables))
    for image, n, found in zip(x, levels, to_numpy(layer(x, levels)), strict=True):
        means = image.mean(axis=(0, 1))
        plain = (image - means) / np.sqrt(image.var(axis=(0, 1)) + 1e-5)
        relative = (means - means.mean()) / np.sqrt(means.var(ddof=1) + 1e-5)
        expected = gain[n] * (plain + blend[n] * relative) + offset[n]
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.every_backend
def test_upsampling_keeps_a_ramp_and_its_corners():
    def ramp(points):
        return np.add.outer(np.linspace(0, 1, points), np.linspace(0, 5, points))[None, ..., None]

    np.testing.assert_allclose(to_numpy(refinenet.DoubleSize()(ramp(3))), ramp(6), atol=1e-5)


def test_inception_score_by_hand():
    assert inception.inception_score(np.tile(np.eye(5), (200, 1))) == pytest.approx((5, 0))
    assert inception.inception_score(np.full((50, 4), 0.25)) == pytest.approx((1, 0))
    soft = np.array([[0.9, 0.1], [0.1, 0.9]])
    assert inception.inception_score(soft)[0] == pytest.approx(1.8**0.9 * 0.2**0.1)
    halves = np.eye(2)[[0] * 100 + [0, 1] * 50]
    assert inception.inception_score(halves) == pytest.approx((1.5, 0.5))


def colour_classifier(activation=None):
    """Scores the three colours by their means."""
    dense = keras.layers.Dense(3, activation, use_bias=False)
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAvgPool2D(), dense])
    model.set_weights([np.eye(3) / 2])
    return model


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_finish_with_a_classifier_from_a_file(activation, tmp_path):
    colour_classifier(activation).save(tmp_path / "colours.keras")
    options = {"samples": 10, "steps": 3, "classifier": tmp_path / "colours.keras"}
    result = PROBLEM.finish(gaussian_model(0.5, 0.001), None, tmp_path / "out", **options)
    samples = np.load(tmp_path / "out/samples.npy")
    odds = np.exp(samples.mean(axis=(1, 2)) / 2)
    expected = inception.inception_score(odds / odds.sum(axis=1, keepdims=True))[0]
    assert result["inception_score"] == pytest.approx(expected, rel=1e-3)
    picture = np.array(Image.open(tmp_path / "out/samples.png"))
    assert picture.shape == (12, 12, 3)
    np.testing.assert_equal(picture[4:8, 8:], samples[5])


def test_the_default_classifier_gets_pixels_as_inception_wants_them(monkeypatch):
    identity = keras.layers.GlobalAvgPool2D()
    monkeypatch.setattr(keras.applications, "InceptionV3", lambda weights: identity)
    pixels = np.broadcast_to([0.0, 51.0, 255.0], (1, 299, 299, 3)).copy()
    expected = keras.applications.inception_v3.preprocess_input(pixels.copy())[:, 0, 0]
    np.testing.assert_allclose(inception.inception_v3()(pixels), expected, atol=1e-3)


def test_bad_options_are_refused_before_any_sampling(monkeypatch, tmp_path):
    def offline(weights):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.applications, "InceptionV3", offline)
    with pytest.raises(model_zoo.DataError, match=r"(?s)URL fetch failure.*classifier=FILE"):
        PROBLEM.check_finish()
    keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Dense(2)]).save(tmp_path / "grey.keras")
    for name in ("absent.keras", "grey.keras"):
        with pytest.raises(model_zoo.DataError, match=f"Cannot use .*{name}"):
            PROBLEM.check_finish(classifier=tmp_path / name)
    with pytest.raises(ValueError, match="`steps` must be"):
        PROBLEM.check_finish(steps=0)
    assert PROBLEM.finish(None, None, tmp_path, samples=0) == {}
