"""Reads a treebank in Penn's bracketed format, such as the WSJ corpus or GUM."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from model_zoo.data.files import Examples, Files
from model_zoo.data.text import read_text

if TYPE_CHECKING:
    from nltk import Tree

FILES = {"train": "train.ptb", "validation": "dev.ptb", "test": "test.ptb"}
MAX_DEPTH = 200
MAX_WORDS = 400
ROOT = "ROOT"

# Comments and the banner of the WSJ files are whole lines; (# #) within a tree is a word.
_BETWEEN_TREES = re.compile(r"(?:[\s\ufeff]+|(?:#|\*x\*).*)*+")
_BRACKET = re.compile(r"[()]")


def read(files: Files) -> Examples:
    examples = {}
    for split, name in FILES.items():
        with files.reading(name) as path:
            examples[split] = {"tree": parse(read_text(path))}
    return examples


def parse(text: str) -> list[Tree]:
    """The trees of a file, without function tags, empty elements or a wrapper around the root."""
    from nltk import Tree

    trees: list[Tree] = []
    start = _skip(text, 0)
    while start < len(text):
        try:
            end = _end_of_tree(text, start)
            trees += _unwrapped(Tree.fromstring(text[start:end]))
        except ValueError as error:
            line = text.count("\n", 0, start) + 1
            raise ValueError(f"the tree at line {line} {error}") from error
        start = _skip(text, end)
    if not trees:
        raise ValueError("it holds no trees")
    return trees


def is_word(tree: Tree) -> bool:
    return isinstance(tree[0], str)


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_TREES.match(text, position)
    return gap.end() if gap else position


def _end_of_tree(text: str, start: int) -> int:
    if text[start] != "(":
        raise ValueError(f"starts with {text[start : start + 20]!r}, not with a bracket")
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return bracket.end()
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    raise ValueError("is never closed")


def _unwrapped(tree: Tree) -> Iterator[Tree]:
    for clean in _cleaned(tree):
        if len(clean.leaves()) > MAX_WORDS:
            raise ValueError(f"has more than {MAX_WORDS} words")
        while (
            clean.label() == ROOT and len(clean) == 1 and not (is_word(clean) or is_word(clean[0]))
        ):
            clean = clean[0]
        yield type(clean)(ROOT, [clean]) if is_word(clean) else clean


def _cleaned(tree: Tree) -> Iterator[Tree]:
    """The node without its annotations, or nothing if it covers no word."""
    label = tree.label().upper()
    if any(isinstance(child, str) for child in tree):
        if len(tree) > 1:
            raise ValueError(f"has a word without a tag of its own under ({tree.label()} ...)")
        if label != "-NONE-":
            yield type(tree)(label, tree)
    elif not len(tree) and label:
        raise ValueError(f"has ({tree.label()}), which lacks a tag or a word")
    elif children := [clean for child in tree for clean in _cleaned(child)]:
        category = label[:1] + re.split(r"[-=|]", label[1:])[0]
        yield type(tree)(ROOT if category in ("", "TOP") else category, children)
