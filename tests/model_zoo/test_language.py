import keras
import numpy as np
import pytest

import model_zoo
from model_zoo.data import text
from model_zoo.models import language

TOKENS = np.random.default_rng(0).integers(5, size=42)
STREAMS, STEPS = 4, 3
SPLIT = text.in_streams(STEPS, (TOKENS[:-1], TOKENS[1:]), None, STREAMS)
SPLITS = model_zoo.Splits(train=SPLIT, test=SPLIT, vocabularies={"tokens": tuple("abcde")})


def small_model(dropout=0.0):
    model = language._stack(SPLITS, STREAMS, 3, [4, 4], dropout, forget_bias=False)
    random = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(random.normal(size=weight.shape))
    return model


def surprisal(model):
    """The total over all streams, each read token by token without a break."""
    embedding, *lstms, kernel, bias = (w.numpy() for w in model.trainable_weights)
    total = 0.0
    for stream in np.array_split(np.c_[TOKENS[:-1], TOKENS[1:]], STREAMS):
        h, c = np.zeros((2, 2, 4))
        for token, target in stream:
            x = embedding[token]
            for n, (w, u, b) in enumerate([lstms[:3], lstms[3:]]):
                z = (x @ w + h[n] @ u + b).reshape(4, 4)
                enter, keep, _, leave = 1 / (1 + np.exp(-z))
                c[n] = keep * c[n] + enter * np.tanh(z[2])
                x = h[n] = leave * np.tanh(c[n])
            logits = x @ kernel + bias
            total += np.log(np.exp(logits).sum()) - logits[target]
    return total


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_metrics_match_an_unbroken_numpy_lstm():
    model = small_model(dropout=0.5)
    model(SPLIT[0][:STREAMS], training=True)  # Leaves a state that evaluation must ignore.
    nats = surprisal(model) / 41
    for name, expected in (("war-and-peace-lstm", nats), ("ptb-lstm", np.exp(nats))):
        assert model_zoo.get(name).evaluate(model, SPLIT) == pytest.approx(expected, rel=1e-5)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("loss", "divisor"), [(language.summed_over_time, 1), (language.averaged_over_time, STEPS)]
)
def test_fit_carries_state_until_it_is_cleared(loss, divisor):
    model = small_model()
    model.compile(keras.optimizers.SGD(0.0), loss)

    def epoch():
        history = model.fit(*SPLIT, batch_size=STREAMS, shuffle=False, verbose=0)
        return history.history["loss"][0]

    expected = pytest.approx(surprisal(model) / len(SPLIT[0]) / divisor, rel=1e-5)
    assert epoch() == expected
    assert epoch() != expected
    model_zoo.get("ptb-lstm").start_epoch(model)
    assert epoch() == expected
    options = {"shuffle": False, "callbacks": [model_zoo.get("ptb-lstm").epoch_callback()]}
    assert model.fit(*SPLIT, STREAMS, 2, verbose=0, **options).history["loss"] == [expected] * 2


@pytest.mark.long
def test_replicas_carry_their_own_streams():
    import tensorflow as tf

    devices = tf.config.list_logical_devices("CPU")[:2]
    if len(devices) < 2:
        pytest.skip("needs two logical devices")

    def train(model):
        model.compile(keras.optimizers.SGD(0.1), language.summed_over_time)
        for _ in range(2):
            model_zoo.get("ptb-lstm").start_epoch(model)
            model.fit(*SPLIT, batch_size=STREAMS, shuffle=False, verbose=0)
        return model_zoo.get("ptb-lstm").evaluate(model, SPLIT)

    alone = train(small_model())
    with tf.distribute.MirroredStrategy(devices).scope():
        assert train(small_model()) == pytest.approx(alone, rel=1e-4)


def test_too_large_a_batch_is_refused():
    with pytest.raises(ValueError, match="batches of 4 rows, not 8"):
        small_model()(SPLIT[0][:8])
