"""A treebank as the two parsers see it: as labelled spans, and as a stream of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from model_zoo.data import treebank
from model_zoo.data.files import Examples
from model_zoo.data.source import Source
from model_zoo.data.text import END, by_frequency, numbered, token_streams
from model_zoo.splits import Split, Splits

if TYPE_CHECKING:
    from nltk import Tree

# The first ids of words and of tags. Brackets keep them apart from anything in a tree.
SPECIAL = ("(padding)", "(unknown)", "(start)", "(stop)")
UNKNOWN = 1
# The generative parser knows only the class of a word that occurs this often or less.
RARE = 9

_SUFFIXES = ("ing", "ed", "ly", "ion", "er", "est", "al", "s", "")
_WORD_CLASSES = ["(number)"] + [f"({case}*{suffix})" for case in "aA" for suffix in _SUFFIXES]


def chains(tree: Tree) -> dict[tuple[int, int], str]:
    """The label of each span between word boundaries; a unary chain is one label, top first."""
    found: dict[tuple[int, int], str] = {}

    def visit(node: Tree, left: int) -> int:
        if treebank.is_word(node):
            return left + 1
        right = left
        for child in node:
            right = visit(child, right)
        found[left, right] = f"{node.label()} {found.get((left, right), '')}".strip()
        return right

    visit(tree, 0)
    return found


def spans(examples: Examples) -> Splits:
    """x holds words, tags, each word's training count and (left, right, label) spans; y lengths.

    The labels that the parser can predict come first in the vocabulary "chains".
    """
    tagged = {split: [tree.pos() for tree in examples[split]["tree"]] for split in examples}
    gold = {split: [chains(tree) for tree in examples[split]["tree"]] for split in examples}
    counts = Counter(word for sentence in tagged["train"] for word, _ in sentence)
    labels = by_frequency((c for tree in gold["train"] for c in tree.values()), first=[""])
    every_label = (c for trees in gold.values() for tree in trees for c in tree.values())
    vocabularies = {
        "words": by_frequency(counts.elements(), first=SPECIAL),
        "tags": by_frequency((t for s in tagged["train"] for _, t in s), first=SPECIAL),
        "labels": labels,
        "chains": by_frequency(every_label, first=labels),
    }
    word_ids, tag_ids, chain_ids = (numbered(vocabularies[v]) for v in ("words", "tags", "chains"))

    def encode(split: str) -> Split:
        start, stop = ((symbol, symbol) for symbol in SPECIAL[2:])
        sentences = [[start, *sentence, stop] for sentence in tagged[split]]
        x: dict[str, list[Any]] = {
            "words": [[word_ids.get(word, UNKNOWN) for word, _ in s] for s in sentences],
            "tags": [[tag_ids.get(tag, UNKNOWN) for _, tag in s] for s in sentences],
            "counts": [[counts[word] for word, _ in s] for s in sentences],
            "spans": [[(*at, chain_ids[c]) for at, c in tree.items()] for tree in gold[split]],
        }
        lengths = np.array([len(sentence) for sentence in tagged[split]], np.int32)
        return {name: _padded(rows) for name, rows in x.items()}, lengths

    train, validation, test = map(encode, treebank.FILES)
    return Splits(train=train, validation=validation, test=test, vocabularies=vocabularies)


def _padded(rows: Sequence[Any]) -> np.ndarray:
    array = np.zeros((len(rows), max(map(len, rows)), *np.shape(rows[0][0])), np.int32)
    for line, row in zip(array, rows, strict=True):
        line[: len(row)] = row
    return array


def linearised(examples: Examples) -> Splits:
    """Trees as "(S (NP dogs )NP (VP bark )VP )S <eos>", with rare words replaced by a class."""
    counts = Counter(word.lower() for tree in examples["train"]["tree"] for word in tree.leaves())

    def walk(node: Tree) -> Iterator[str]:
        if treebank.is_word(node):
            yield node[0].lower() if counts[node[0].lower()] > RARE else _word_class(node[0])
            return
        yield f"({node.label()}"
        for child in node:
            yield from walk(child)
        yield f"){node.label()}"

    tokens = {
        split: [END, *(token for tree in examples[split]["tree"] for token in (*walk(tree), END))]
        for split in examples
    }
    vocabulary = by_frequency(tokens["train"], first=[SPECIAL[UNKNOWN], *_WORD_CLASSES])
    known = set(vocabulary)
    tokens = {s: [t if t in known else SPECIAL[UNKNOWN] for t in tokens[s]] for s in tokens}
    return token_streams(tokens, vocabulary)


def _word_class(word: str) -> str:
    if any(map(str.isdigit, word)):
        return "(number)"
    suffix = next(suffix for suffix in _SUFFIXES if word.endswith(suffix))
    return f"({'A' if word[0].isupper() else 'a'}*{suffix})"


SPANS = Source(
    name="treebank",
    urls=dict.fromkeys(treebank.FILES.values()),
    read=treebank.read,
    encode=spans,
    other_folders=("wsj", "gum"),
    apart=True,  # nltk and its trees take forty times the size of the files.
)
LINEARISED = replace(SPANS, encode=linearised)
