"""The base of the zoo's random layers."""

from typing import Any

import keras


class RandomLayer(keras.layers.Layer):
    """A layer with a random stream of its own, which `keras.utils.set_random_seed` fixes."""

    def __init__(self, **layer_arguments: Any) -> None:
        super().__init__(**layer_arguments)
        self.stream = keras.random.SeedGenerator()
