"""Lookahead, SWA and Schedule-Free: the weights that are evaluated, and batch norm for them."""

import keras
import numpy as np
import pytest

import keras_demon
from tests.keras_demon.support import (
    arrays,
    assert_close,
    every_class,
    fit,
    gradient_batches,
    numbers,
    run,
    small_model,
    tensors,
    variables,
)

pytestmark = pytest.mark.every_backend
ARGUMENTS = {"learning_rate": 0.01, "total_steps": 9, "weight_decay": 0.5}


def check_followers(name):
    """Against the same rule alone, with its weights moved and averaged from outside."""
    batches, plain = gradient_batches(8), keras_demon.get(name, **ARGUMENTS)
    for batch in batches[2:]:
        batch[10][5:] = 0
    weights, slow, snapshots, expected = variables(arrays(0)), arrays(0), [], []
    for step, batch in enumerate(batches):
        plain.apply(tensors(batch), weights)
        if step % 3 == 2:
            slow = [a + 0.25 * (b - a) for a, b in zip(slow, numbers(weights), strict=True)]
            for weight, value in zip(weights, slow, strict=True):
                weight.assign(np.float32(value))
        expected.append(numbers(weights))
        if step in (3, 5, 7):
            plain.use_evaluation_weights()
            snapshots.append(numbers(weights))
            plain.use_training_weights()

    wrapped = keras_demon.Lookahead(keras_demon.get(name, **ARGUMENTS), 3, 0.25)
    both = type(wrapped).from_config(keras_demon.SWA(wrapped, 3, 2).get_config())
    weights = variables(arrays(0))
    assert_close(run(both, weights, batches), expected, 1e-4)
    both.finalize_variable_values(weights)
    assert_close(numbers(weights), [np.mean(x, axis=0) for x in zip(*snapshots, strict=True)], 1e-4)


@every_class
def test_lookahead_and_swa_follow_any_rule(name):
    check_followers(name)


@pytest.mark.parametrize("name", ["lazy-adam", "schedule-free-adamw"])
def test_also_one_that_skips_rows_or_has_an_average(name):
    check_followers(name)


def test_a_saved_run_resumes_with_its_averages(tmp_path):
    def compiled():
        model = small_model()
        model.compile(keras_demon.SWA(keras_demon.Lookahead("radam", 3), 2, 1), "mse")
        return model

    whole, half = compiled(), compiled()
    fit(whole, 2)
    fit(half, 1)
    half.save(tmp_path / "half.keras")
    loaded = keras.saving.load_model(tmp_path / "half.keras")
    fit(loaded, 1)
    assert_close(loaded.get_weights(), whole.get_weights())


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras_demon.Lookahead(keras.optimizers.Adam()), "a keras-demon optimizer"),
        (lambda: keras_demon.Lookahead("adam", 0), "sync_period=0"),
        (lambda: keras_demon.Adam(slow_step_size=2), "slow_step_size=2"),
        (lambda: keras_demon.SWA(keras_demon.Adam(use_ema=True)), "Use one"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.backend("torch")
def test_schedule_free_is_its_authors():
    import schedulefree
    import torch

    theirs = [torch.nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in arrays(0)]
    oracle = schedulefree.AdamWScheduleFree(theirs, 0.01, warmup_steps=10, weight_decay=0.1)
    weights = variables(arrays(0))
    ours = keras_demon.ScheduleFreeAdamW(0.01, warmup_steps=10, weight_decay=0.1)
    oracle.train()
    for batch in gradient_batches(100):
        for weight, gradient in zip(theirs, batch, strict=True):
            weight.grad = torch.tensor(gradient, dtype=torch.float64)
        oracle.step()
        ours.apply(tensors(batch), weights)
        assert_close(numbers(weights), [x.detach().numpy() for x in theirs])
    oracle.eval()
    ours.finalize_variable_values(weights)
    assert_close(numbers(weights), [x.detach().numpy() for x in theirs])


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.x, self.y


def with_batch_norm(optimizer):
    """The first norm is frozen, as a pretrained one would be."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3,))
    x = keras.layers.BatchNormalization(name="kept")(inputs)
    x = keras.layers.BatchNormalization(name="norm")(keras.layers.Dense(4, name="before")(x))
    model = keras.Model(inputs, keras.layers.Dense(1)(x))
    model.get_layer("kept").trainable = False
    model.compile(optimizer, "mse")
    return model


X, Y = arrays(0, [(40, 3), (40, 1)])
X[32:] += 100  # These are held out, and would show in the statistics.


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: keras_demon.ScheduleFreeAdamW(0.1), (X, Y, 32)),
        (lambda: keras_demon.SWA(keras_demon.Adam(0.1), 0, 1), (Batches(X[:32], Y[:32]),)),
    ],
)
def test_fit_refreshes_batch_norm_for_the_average(make, data):
    model = with_batch_norm(make())
    held_out = {"validation_split": 0.2} if len(data) > 1 else {"validation_data": (X[32:], Y[32:])}
    history = model.fit(*data, epochs=3, verbose=0, **held_out).history
    kernel, bias = model.get_layer("before").get_weights()
    features = X[:32] / np.sqrt(1.001) @ kernel + bias
    norm = model.get_layer("norm")
    assert_close(norm.get_weights()[2:], [features.mean(axis=0), features.var(axis=0)], 1e-4)
    assert_close(model.get_layer("kept").get_weights()[2:], [np.zeros(3), np.ones(3)], 0)
    assert norm.momentum == 0.99
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(X[32:], Y[32:], verbose=0))


def test_a_generator_is_not_read_behind_the_users_back():
    model = with_batch_norm(keras_demon.ScheduleFreeAdamW(0.1))
    with pytest.warns(UserWarning, match="refresh_batch_norm"):
        model.fit(((X, Y) for _ in range(3)), steps_per_epoch=3, verbose=0)
    keras_demon.refresh_batch_norm(model, X, batch_size=40)
    outputs = [keras.ops.convert_to_numpy(model(X, training=mode)) for mode in (False, True)]
    np.testing.assert_allclose(*outputs, atol=1e-3)
