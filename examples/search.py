"""Searches Demon's rate and momentum for the network of fine_tune.py.

python examples/search.py [BACKBONE]    # kill it at any time: the same command resumes
keras-demon report runs/search
"""

import argparse
from pathlib import Path

import keras
import keras_tuner
from fine_tune import RESNET, digits, load_backbone, with_head

import tuning


def main(source: str, out: Path, epochs: int) -> None:
    def build(hp: keras_tuner.HyperParameters) -> keras.Model:
        model = with_head(load_backbone(source))
        optimizer = tuning.demon_space(hp, learning_rate=[3e-5, 1e-4, 3e-4], momentum=[0.9, 0.95])
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    tuner = tuning.Tuner(build, "val_accuracy", directory=out.parent, project_name=out.name)
    tuner.search(*digits(), epochs=epochs, validation_split=0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backbone", nargs="?", default=RESNET, help="a preset or a .keras file")
    parser.add_argument("--out", type=Path, default=Path("runs/search"))
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    main(arguments.backbone, arguments.out, arguments.epochs)
