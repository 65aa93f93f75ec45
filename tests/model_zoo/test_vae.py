import keras
import numpy as np
import pytest

import model_zoo

pytestmark = pytest.mark.every_backend


def test_the_metric_is_the_negative_elbo_found_by_quadrature():
    keras.utils.set_random_seed(0)
    problem = model_zoo.get("mnist-vae")
    image = np.random.default_rng(0).integers(256, size=(1, 28, 28, 1), dtype="uint8")
    split = np.repeat(image, 4000, axis=0), np.zeros(4000)
    model = problem.build("sgd", model_zoo.Splits(train=split, test=split))
    mean, variance = np.array([3.0, -2.0]), np.array([25.0, 0.25])
    model.get_layer("mean").set_weights([np.zeros((128, 2)), mean])
    model.get_layer("log_variance").set_weights([np.zeros((128, 2)), np.log(variance)])
    decoder = model.get_layer("decoder")
    decoder.set_weights([1.5 * weight for weight in decoder.get_weights()])

    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    z = mean + np.sqrt(variance) * np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    mass = np.outer(weights, weights).ravel() / (2 * np.pi)
    p = 1 / (1 + np.exp(-keras.ops.convert_to_numpy(decoder(z)).astype(float)))
    grey = image.ravel() / 255
    log_likelihood = np.log(p) @ grey + np.log(1 - p) @ (1 - grey)
    log_ratio = (z**2 - (z - mean) ** 2 / variance - np.log(variance)).sum(axis=1) / 2
    expected = mass @ (log_ratio - log_likelihood)
    standard_error = np.sqrt(mass @ (log_likelihood - mass @ log_likelihood) ** 2 / 4000)

    assert problem.evaluate(model, split) == pytest.approx(expected, abs=4 * standard_error)
    loss = model.evaluate(*split, batch_size=1000, verbose=0)
    assert loss == pytest.approx(expected, abs=4 * standard_error)
