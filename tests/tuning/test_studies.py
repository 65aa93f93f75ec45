import keras
import numpy as np
import pandas as pd
import pytest

import keras_demon
from tuning import studies
from tuning.studies import convergence, counterexample, regression


def test_the_objectives_are_smooth_with_constant_1_and_their_gradients_are_right():
    generator = np.random.default_rng(1)
    for f in convergence.objectives().values():
        for a, b in generator.normal(size=(20, 2, convergence.DIMENSIONS)):
            assert np.linalg.norm(f.gradient(a) - f.gradient(b)) <= np.linalg.norm(a - b)
            slope = (f.value(a + 1e-5 * b) - f.value(a - 1e-5 * b)) / 2e-5
            assert f.gradient(a) @ b == pytest.approx(slope, abs=1e-5)


def test_theorem_1_holds_on_iterates_that_follow_its_recurrence():
    table = convergence.measure(steps=30)
    assert (table.suboptimality > 0).all() and (table.suboptimality < table.bound).all()
    f, points = convergence.objectives()["Huber"], [np.zeros(convergence.DIMENSIONS)] * 2
    for t in range(1, 30):
        beta = (t + 1) / (t * (t + 2))
        points.append(points[-1] - 0.35 * f.gradient(points[-1]) + beta * (points[-1] - points[-2]))
    gaps = table.query("problem == 'Huber' and rate == 0.35").suboptimality.to_numpy()
    fall = f.value(points[0]) - f.value(np.mean(points[1:], axis=0))
    assert gaps[0] - gaps[-1] == pytest.approx(fall, rel=1e-4)


@pytest.mark.parametrize(("positives", "negatives"), [(1, 1), (7, 2), (30, 11)])
def test_the_closed_form_is_the_pseudo_inverse(positives, negatives):
    labels = np.array([1.0] * positives + [-1.0] * negatives)
    data = counterexample.features(labels)
    kernel = data @ data.T
    assert (kernel[0, 0], kernel[-1, -1], kernel[0, -1]) == (4, 8, 1)
    solved = np.linalg.pinv(data) @ labels
    np.testing.assert_allclose(counterexample.minimum_norm_solution(labels), solved, atol=1e-12)


def test_sgd_makes_no_error_and_adaptive_methods_miss_every_unseen_negative():
    table = counterexample.summarise(counterexample.measure(steps=200)).reset_index()
    adaptive = table.optimizer.isin(["AdaGrad", "RMSProp", "Adam", "Demon Adam"])
    np.testing.assert_allclose(table.error, adaptive * (1 - table.p), atol=1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize("name", [name for name, *_ in regression.GRIDS.values()])
def test_the_vectorised_simulation_equals_calls_of_apply(name):
    inputs, variances = regression.draw_inputs(4, trials=2)
    start, momentum = np.float32([1, -2]), 0.0 if name == "sgd" else 0.8
    arguments = map(keras.ops.convert_to_tensor, (start, inputs, variances, np.int32(20)))
    simulate = regression.simulator(name, [(0.3, 0.0), (0.05, momentum)])
    last, highest = (keras.ops.convert_to_numpy(x)[1, 1, 0] for x in simulate(*arguments))

    key = keras_demon.get(name).momentum_name
    optimizer = keras_demon.get(name, learning_rate=0.05, total_steps=20, **{key: momentum})
    weight, losses = keras.Variable(start), []
    for a in inputs[:, :, 1, 0]:
        optimizer.apply([a * (a @ weight.numpy())], [weight])
        losses.append(weight.numpy() ** 2 @ [1, 1 / 4] / 2)
    assert (last, highest) == pytest.approx((losses[-1], max(losses[10:])), rel=1e-4)


def test_the_inputs_have_the_stated_condition_numbers():
    inputs, variances = regression.draw_inputs(64, trials=200)
    np.testing.assert_allclose(np.mean(inputs**2, axis=(0, 3)), variances, rtol=0.03)
    np.testing.assert_allclose(variances[0] / variances[1], [64, 64, 64**2 / 4])


def test_a_study_writes_its_table_and_figure(tmp_path, monkeypatch):
    measure = regression.measure
    monkeypatch.setattr(regression, "measure", lambda: measure([16, 64], trials=10))
    studies.run("regression", tmp_path)
    table = pd.read_csv(tmp_path / "regression.csv")
    # At a rate just under 2, the slow axis shrinks by 2 / kappa on half of the steps.
    sgd = table.query("optimizer == 'SGD' and distribution == 'Discrete' and kappa == 64")
    assert 1.5 / 64 < sgd.rate.item() < 3 / 64
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".png", ".pdf"}
