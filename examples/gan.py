"""A GAN of scikit-learn's digits on TensorFlow, with a Demon optimizer for each network.

python examples/gan.py    # writes runs/gan/samples.png; after a kill, the same command resumes
"""

import argparse
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

import keras_demon

NOISE, PIXELS = 16, 64


def network(inputs: int, outputs: int, activation: str | None) -> keras.Model:
    hidden = [layers.Dense(128, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, activation)])


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator = network(NOISE, PIXELS, "sigmoid")
        self.critic = network(PIXELS, 1, None)
        self.noise = keras.random.SeedGenerator(0)
        self.built = True

    def compile(self, generator_optimizer: Any, critic_optimizer: Any) -> None:
        super().compile()
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer
        # Built now, so that BackupAndRestore has somewhere to put their state.
        generator_optimizer.build(self.generator.trainable_variables)
        critic_optimizer.build(self.critic.trainable_variables)

    def sample(self, count: Any) -> Any:
        return self.generator(keras.random.normal((count, NOISE), seed=self.noise))

    def train_step(self, real: Any) -> dict[str, Any]:
        with tf.GradientTape(persistent=True) as tape:
            on_real, on_fake = self.critic(real), self.critic(self.sample(ops.shape(real)[0]))
            critic_loss = ops.mean(ops.softplus(-on_real) + ops.softplus(on_fake))
            generator_loss = ops.mean(ops.softplus(-on_fake))
        self.critic_optimizer.apply(tape.gradient(critic_loss, self.critic.trainable_variables))
        self.generator_optimizer.apply(
            tape.gradient(generator_loss, self.generator.trainable_variables)
        )
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def main(out: Path, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    gan = GAN()
    optimizers = (
        keras_demon.DemonAdam(3e-4, beta_1=0.5, name="generator"),
        keras_demon.DemonAdam(1e-3, beta_1=0.5, name="critic"),
    )
    gan.compile(*optimizers)
    callbacks = [
        keras.callbacks.BackupAndRestore(out / "backup"),
        keras_demon.FitHorizon(),  # It finds both optimizers among the model's attributes.
        keras_demon.LogHyperparameters(),
    ]
    gan.fit(
        load_digits().data.astype("float32") / 16, epochs=epochs, callbacks=callbacks, verbose=2
    )
    print("Steps taken:", [int(optimizer.iterations) for optimizer in optimizers])
    samples = ops.convert_to_numpy(gan.sample(100))
    sheet = samples.reshape(10, 10, 8, 8).swapaxes(1, 2).reshape(80, 80, 1)
    keras.utils.save_img(out / "samples.png", sheet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/gan"))
    parser.add_argument("--epochs", type=int, default=100)
    arguments = parser.parse_args()
    main(arguments.out, arguments.epochs)
