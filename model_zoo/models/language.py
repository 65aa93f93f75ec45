"""The three LSTM language models, which carry their state from batch to batch."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from model_zoo import scoring, state
from model_zoo.data.text import PADDING
from model_zoo.losses import cross_entropy_where, serializable
from model_zoo.splits import Split, Splits


@serializable
class Carry(layers.Wrapper):
    """Starts an LSTM where it ended on the last batch. Gradients stop at the batch's edge.

    Unlike `stateful=True` it works under tf.distribute, where each replica keeps its own rows.
    """

    def __init__(self, layer: layers.LSTM, streams: int, **layer_arguments: Any) -> None:
        super().__init__(layer, **layer_arguments)
        self.streams = streams
        self.state = keras.Variable(
            "zeros",
            shape=(2, streams, layer.units),
            dtype=self.variable_dtype,
            trainable=False,
            synchronization="on_read",
            aggregation="only_first_replica",
            name=state.CARRIED,
        )

    def call(self, sequences: Any) -> Any:
        rows = ops.shape(sequences)[0]
        if isinstance(rows, int) and rows > self.streams:
            raise ValueError(f"This model takes batches of {self.streams} rows, not {rows}.")
        # The copy keeps torch's backward pass from seeing the assignment below.
        last = ops.copy(ops.cast(self.state, sequences.dtype))
        outputs, *final = self.layer(sequences, initial_state=[last[0, :rows], last[1, :rows]])
        new = ops.concatenate([ops.stop_gradient(ops.stack(final)), last[:, rows:]], axis=1)
        self.state.assign(ops.cast(ops.reshape(new, self.state.shape), self.variable_dtype))
        return outputs

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], self.layer.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "streams": self.streams}


@serializable
def summed_over_time(y_true: Any, y_pred: Any) -> Any:
    return ops.sum(cross_entropy_where(y_true != PADDING, y_true, y_pred), axis=1)


@serializable
def averaged_over_time(y_true: Any, y_pred: Any) -> Any:
    return summed_over_time(y_true, y_pred) / y_pred.shape[1]


def ptb(splits: Splits, batch_size: int) -> keras.Model:
    """The medium model of Zaremba et al."""
    return _stack(splits, batch_size, 650, [650] * 2, dropout=0.5, forget_bias=False)


def war_and_peace(splits: Splits, batch_size: int) -> keras.Model:
    return _stack(splits, batch_size, 64, [128] * 2, dropout=0.0, forget_bias=True)


def generative_parser(splits: Splits, batch_size: int) -> keras.Model:
    """Choe and Charniak's, at a third of its width."""
    return _stack(splits, batch_size, 500, [500] * 3, dropout=0.7, forget_bias=True)


def _stack(
    splits: Splits,
    streams: int,
    embedding: int,
    widths: list[int],
    dropout: float,
    forget_bias: bool,
) -> keras.Model:
    def uniform() -> keras.Initializer:
        return keras.initializers.RandomUniform(-0.05, 0.05)

    vocabulary = len(splits.vocabularies["tokens"])
    tokens = keras.Input(splits.train[0].shape[1:], dtype="int32")
    x = layers.Embedding(vocabulary, embedding, embeddings_initializer=uniform())(tokens)
    for width in widths:
        lstm = layers.LSTM(
            width,
            kernel_initializer=uniform(),
            recurrent_initializer=uniform(),
            unit_forget_bias=forget_bias,
            return_sequences=True,
            return_state=True,
        )
        x = Carry(lstm, streams)(layers.Dropout(dropout)(x))
    x = layers.Dropout(dropout)(x)
    logits = layers.Dense(vocabulary, kernel_initializer=uniform(), dtype="float32")(x)
    return keras.Model(tokens, logits, name="language_model")


def loss_per_token(model: keras.Model, split: Split) -> float:
    """Cross-entropy in nats, from a cleared state that is then carried through the split."""
    streams = state.carried(model)[0].shape[1]
    losses = scoring.per_example(model, split, _row_losses, batch_size=streams)
    return losses.sum(dtype=np.float64) / np.count_nonzero(split[1] != PADDING)


def perplexity(model: keras.Model, split: Split) -> float:
    with np.errstate(over="ignore"):
        return np.exp(loss_per_token(model, split))


def _row_losses(model: keras.Model, x: Any, y: Any) -> Any:
    return summed_over_time(y, model(x, training=False))
