"""The span-based constituency parser of Cross and Huang, trained with a dynamic oracle."""

from functools import partial
from itertools import pairwise
from typing import Any

import keras
from keras import layers, ops

from model_zoo import backend
from model_zoo.data.parsing import SPECIAL, UNKNOWN
from model_zoo.losses import cross_entropy_where, serializable
from model_zoo.models import transitions
from model_zoo.models.noise import RandomLayer
from model_zoo.splits import Splits

UNITS = 200
# In training, a word seen c times is hidden with probability HIDING / (HIDING + c).
HIDING = 0.8375

_small = partial(keras.initializers.RandomUniform, -0.01, 0.01)


def _head(classes: int) -> keras.Sequential:
    hidden = layers.Dense(UNITS, activation="relu", kernel_initializer=_small())
    scores = layers.Dense(classes, kernel_initializer="zeros", dtype="float32")
    return keras.Sequential([layers.Dropout(0.5), hidden, scores])


class TwoWayLSTM(layers.Layer):
    """Reverses each sentence within its own length, so that padding comes last both ways."""

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.ahead, self.behind = (
            layers.LSTM(
                UNITS,
                kernel_initializer=_small(),
                recurrent_initializer=_small(),
                unit_forget_bias=False,
                return_sequences=True,
            )
            for _ in range(2)
        )
        self.ahead.build(shape)
        self.behind.build(shape)

    def call(self, x: Any, last: Any) -> tuple[Any, Any]:
        mirror = ops.maximum(last[:, None] - ops.arange(ops.shape(x)[1]), 0)
        return self.ahead(x), _at(self.behind(_at(x, mirror)), mirror)


@serializable
class SpanParser(RandomLayer):
    """Outputs each sentence's loss, times `weight`; `parse` decodes.

    `tags` and `chains` name the ids, for scoring. The first `labels` chains can be predicted.
    """

    def __init__(
        self, words: int, tags: list[str], chains: list[str], labels: int, weight: int, **rest: Any
    ) -> None:
        super().__init__(**rest)
        self.tags, self.chains, self.labels, self.weight = tags, chains, labels, weight
        self.word_vectors = layers.Embedding(words, 50, embeddings_initializer=_small())
        self.tag_vectors = layers.Embedding(len(tags), 20, embeddings_initializer=_small())
        self.lower, self.upper = TwoWayLSTM(), TwoWayLSTM()
        self.dropout = layers.Dropout(0.5)
        self.structure_head, self.label_head = _head(2), _head(labels)
        # Cutting each batch to its longest sentence saves more than XLA would.
        self.supports_jit = not backend.shapes_can_depend_on_data()

    def build(self, shapes: Any) -> None:
        self.word_vectors.build()
        self.tag_vectors.build()
        self.lower.build((None, None, 70))
        self.upper.build((None, None, 2 * UNITS))
        self.structure_head.build((None, None, 4 * 4 * UNITS))
        self.label_head.build((None, None, 3 * 4 * UNITS))

    def call(self, x: dict[str, Any], training: bool = False) -> Any:
        posts, lengths = self._encode(x, training)
        states = self._decide(ops.stop_gradient(posts), lengths, explore=training)
        shift, label = transitions.oracle(states, x["spans"])
        can_shift, can_combine = transitions.choices(states, lengths)
        structure = self.structure_head(_spans(posts, states, lengths), training=training)
        labels = self.label_head(_spans(posts, states[..., 1:], lengths), training=training)
        labelled = transitions.reached(states, lengths) & (label < self.labels)
        losses = cross_entropy_where(can_shift & can_combine, shift, structure)
        return self.weight * ops.sum(losses + cross_entropy_where(labelled, label, labels), axis=1)

    def compute_output_spec(self, x: dict[str, Any], training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor(x["words"].shape[:1], "float32")

    def get_config(self) -> dict[str, Any]:
        # Keras 3.15's automatic config would leave out the layer's name.
        own = {"words": self.word_vectors.input_dim, "labels": self.labels, "weight": self.weight}
        return {**super().get_config(), **own, "tags": list(self.tags), "chains": list(self.chains)}

    def parse(self, x: dict[str, Any]) -> tuple[Any, Any]:
        """Greedy decoding: the (left, right) spans of each sentence, and their label scores."""
        posts, lengths = self._encode(x, training=False)
        spans = self._decide(posts, lengths, explore=False)[..., 1:]
        return spans, self.label_head(_spans(posts, spans, lengths), training=False)

    def _encode(self, x: dict[str, Any], training: bool) -> tuple[Any, Any]:
        """A vector for each boundary between words, such that a span is a difference of two."""
        words, tags, counts = x["words"], x["tags"], x["counts"]
        lengths = ops.sum(ops.cast(words > 0, "int32"), axis=1) - 2
        if backend.shapes_can_depend_on_data():
            words, tags, counts = (ids[:, : ops.max(lengths) + 2] for ids in (words, tags, counts))
        if training:
            chance = HIDING / (HIDING + ops.cast(counts, "float32"))
            hidden = keras.random.uniform(ops.shape(words), seed=self.stream) < chance
            words = ops.where(hidden & (words >= len(SPECIAL)), UNKNOWN, words)
        vectors = ops.concatenate([self.word_vectors(words), self.tag_vectors(tags)], axis=-1)
        lower = self.lower(vectors, lengths + 1)
        between = self.dropout(ops.concatenate(lower, axis=-1), training=training)
        upper = self.upper(between, lengths + 1)
        ahead, behind = (ops.concatenate(pair, axis=-1) for pair in zip(lower, upper, strict=True))
        return ops.concatenate([ahead[:, :-1], -behind[:, 1:]], axis=-1), lengths

    def _decide(self, posts: Any, lengths: Any, explore: bool) -> Any:
        """The states under the model's best actions or, to explore, under sampled ones."""
        count, longest = ops.shape(posts)[0], ops.shape(posts)[1] - 1
        odds = ops.ones((2 * longest, count, 1), "float32")
        if explore:
            uniform = keras.random.uniform(ops.shape(odds), seed=self.stream)
            odds = uniform / (1 - uniform)

        def wants_shift(states: Any, step: Any) -> Any:
            scores = self.structure_head(_spans(posts, states, lengths), training=False)
            return scores[..., 1] - scores[..., 0] > ops.log(odds[step])

        return transitions.follow(wants_shift, lengths, longest)


def _at(sequences: Any, positions: Any) -> Any:
    """Each sequence's vectors at its own (batch, positions)."""
    count, width = ops.shape(sequences)[:2]
    vectors = ops.reshape(sequences, (-1, sequences.shape[-1]))
    return ops.take(vectors, positions + width * ops.arange(count)[:, None], axis=0)


def _spans(posts: Any, boundaries: Any, lengths: Any) -> Any:
    """The features of the spans into which the boundaries cut the sentence."""
    inner = [_at(posts, cut) for cut in ops.unstack(boundaries, axis=-1)]
    cuts = [posts[:, :1], *inner, _at(posts, lengths[:, None])]
    return ops.concatenate([right - left for left, right in pairwise(cuts)], axis=-1)


def build(splits: Splits, batch_size: int) -> keras.Model:
    x = {
        name: keras.Input((None,), dtype="int32", name=name) for name in ("words", "tags", "counts")
    }
    x["spans"] = keras.Input((None, 3), dtype="int32", name="spans")
    words, tags, chains, labels = (
        splits.vocabularies[v] for v in ("words", "tags", "chains", "labels")
    )
    # The published rates are for a loss summed over the batch, and Keras takes the mean.
    parser = SpanParser(
        len(words), list(tags), list(chains), len(labels), batch_size, name="parser"
    )
    return keras.Model(x, parser(x), name="span_parser")
