"""Problems small enough to train in a moment, written as a user would write their own."""

import os
import signal
from dataclasses import replace

import numpy as np

import model_zoo
from model_zoo import scoring


def data(data_dir):
    rng = np.random.default_rng(int((data_dir / "seed").read_text()) if data_dir else 0)
    x = rng.normal(size=(170, 6)).astype("float32")
    y = np.tanh(x[:, :1] - x[:, 1:2] * x[:, 2:3])
    return model_zoo.Splits(train=(x[:130], y[:130]), test=(x[130:], y[130:]))


def network(dropout):
    def build(splits, batch_size):
        import keras

        hidden = keras.layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(1e-3))
        layers = [hidden, keras.layers.Dropout(dropout), keras.layers.Dense(1)]
        layers += [keras.layers.Rescaling(float(x)) for x in os.environ.get("TOY_SCALE", "")]
        return keras.Sequential([keras.Input((6,)), *layers])

    return build


evaluations = 0


def score(model, split):
    """The mean squared error. A test can have the process killed at its nth evaluation."""
    global evaluations
    evaluations += 1
    if str(evaluations) == os.environ.get("TOY_DIES_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return np.mean((scoring.per_example(model, split) - split[1]) ** 2)


noisy = model_zoo.Problem(
    name="noisy",
    parameters=65,
    batch_size=16,
    epochs=(4,),
    metric="mse",
    data=data,
    model=network(0.2),
    loss="mse",
    score=score,
)
plain = replace(noisy, name="plain", model=network(0.0))


def with_own_step(splits, batch_size):
    """Its step ignores sample weights, and goes half as far as Keras's."""
    import keras
    import tensorflow as tf

    class Halved(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, self(x, training=True))
            weights = self.trainable_weights
            self.optimizer.apply([g / 2 for g in tape.gradient(loss, weights)], weights)
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            self.metrics[0].update_state(loss * replicas, sample_weight=tf.shape(x)[0])
            return self.get_metrics_result()

    return Halved([keras.Input((6,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])


own_step = replace(noisy, name="own step", model=with_own_step)
compiled = replace(plain, name="compiled", jit_on_cpu=True)
