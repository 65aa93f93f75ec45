"""Fine-tunes a pretrained network on scikit-learn's digits: first a new head, then all of it.

    pip install keras-hub huggingface_hub safetensors "keras<3.16"   # keras-hub 0.32 fails on 3.16
    python examples/fine_tune.py                     # an ImageNet ResNet-18 from Hugging Face
    python examples/fine_tune.py my_backbone.keras   # or your own, from images to feature maps

If it is killed while training the whole network, the same command carries on from the last epoch.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_demon

RESNET = "hf://timm/resnet18.a1_in1k"


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Shuffled, as 32 x 32 colour images with a mean near 0."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images = np.kron(data.images[order, ..., None] / 4 - 1, np.ones((4, 4, 3)))
    return images.astype("float32"), data.target[order]


def load_backbone(source: str) -> keras.Model:
    if source.endswith(".keras"):
        return keras.saving.load_model(source, compile=False)
    import keras_hub

    return keras_hub.models.Backbone.from_preset(source)


def with_head(backbone: keras.Model) -> keras.Model:
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((32, 32, 3)), backbone, *head])


def main(source: str, out: Path, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    (x, y), backbone = digits(), load_backbone(source)
    model = with_head(backbone)

    def train(optimizer: keras.optimizers.Optimizer, *callbacks: keras.callbacks.Callback) -> None:
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        every = [*callbacks, keras_demon.FitHorizon(), keras_demon.LogHyperparameters()]
        model.fit(x, y, epochs=epochs, validation_split=0.2, callbacks=every, verbose=2)

    backbone.trainable = False
    train(keras_demon.DemonAdam(1e-3))

    backbone.trainable = True
    tuned = keras.optimizers.AdamW(1e-3, weight_decay=0.01)  # What this script used before Demon.
    tuned.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    train(keras_demon.from_keras(tuned), keras.callbacks.BackupAndRestore(out / "backup"))
    model.save(out / "model.keras")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backbone", nargs="?", default=RESNET, help="a preset or a .keras file")
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tune"))
    parser.add_argument("--epochs", type=int, default=3, help="of each stage")
    arguments = parser.parse_args()
    main(arguments.backbone, arguments.out, arguments.epochs)
