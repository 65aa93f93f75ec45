"""Labelled bracket F1, by the conventions of evalb with Collins's parameters."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import keras
import numpy as np

from model_zoo.data.treebank import ROOT
from model_zoo.splits import Split, batches, rows
from model_zoo.state import Rehearsal

PUNCTUATION = {",", ".", ":", "``", "''"}
BATCH_SIZE = 50

Span = tuple[int, int, str]


def brackets(spans: Iterable[Span], tags: Sequence[str]) -> Counter[Span]:
    """What counts of a tree: no punctuation, no root, and PRT the same as ADVP."""
    position = [0, *accumulate(int(tag not in PUNCTUATION) for tag in tags)]
    return Counter(
        (position[left], position[right], "ADVP" if label == "PRT" else label)
        for left, right, chain in spans
        for label in chain.split()
        if label != ROOT and position[left] < position[right]
    )


def f1_percent(model: keras.Model, split: Split) -> float:
    """Decodes every sentence, and scores all their brackets together."""
    parser, parse = model.get_layer("parser"), Rehearsal(model, _parse)
    matched = total = 0
    by_length = batches(rows(split, np.argsort(split[1], kind="stable")), BATCH_SIZE)
    for x, lengths, parsed in [(x, lengths, parse.start(x)) for x, lengths in by_length]:
        spans, scores = map(keras.ops.convert_to_numpy, parsed)
        if not np.isfinite(scores).all():
            return float("nan")
        for row, length in enumerate(lengths):
            labels = scores[row, : 2 * length - 1].argmax(-1)
            labels[-1] = 1 + scores[row, 2 * length - 2, 1:].argmax()  # The root has a label.
            tags = [parser.tags[tag] for tag in x["tags"][row, 1 : length + 1]]
            predicted, gold = (
                brackets([(left, right, parser.chains[label]) for left, right, label in tree], tags)
                for tree in (np.column_stack([spans[row, : len(labels)], labels]), x["spans"][row])
            )
            matched += (predicted & gold).total()
            total += predicted.total() + gold.total()
    return 200 * matched / max(total, 1)


def _parse(model: keras.Model, x: dict[str, Any]) -> tuple[Any, Any]:
    return model.get_layer("parser").parse(x)
