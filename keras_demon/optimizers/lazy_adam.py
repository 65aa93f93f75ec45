"""Adam for large embeddings."""

from keras_demon.optimizers.adam import Adam
from keras_demon.registry import register


@register("lazy-adam")
class LazyAdam(Adam):
    """`Adam` on the rows that a batch touches, as tensorflow-addons' `LazyAdam`.

    A row whose gradient is all zero keeps its weights and its averages, and does not decay. The
    bias correction goes by the run's step, not the row's. It saves time where gradients are sparse,
    as an embedding's are on TensorFlow, and gives the same result where they are dense.

    >>> model.compile(keras_demon.LazyAdam(1e-3), loss="mse")
    """

    skips_idle_rows = True
