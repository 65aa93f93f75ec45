"""How each Keras backend stores, compiles and distributes an update."""

import keras

from keras_demon.backends.base import Backend


def current() -> Backend:
    """The backend that Keras runs on. No other is ever imported."""
    match keras.config.backend():
        case "tensorflow":
            from keras_demon.backends.tensorflow import TensorFlowBackend

            return TensorFlowBackend()
        case "jax":
            from keras_demon.backends.jax import JaxBackend

            return JaxBackend()
        case "torch":
            from keras_demon.backends.torch import TorchBackend

            return TorchBackend()
    return Backend()
