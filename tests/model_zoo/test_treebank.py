import nltk
import pytest

from model_zoo import DataError
from model_zoo.data import parsing, source, treebank
from tests.model_zoo.formats import TREES


def flat(text):
    return [tree.pformat(margin=1000) for tree in treebank.parse(text)]


def test_annotations_are_removed():
    text = """*x* A banner (of sorts *x*
    ( (S-TPC-1 (NP-SBJ (NP (-NONE- *T*-2))) (ADVP|PRT (RB up)) (NP=2 (-LRB- -LRB-)
    (# #)) (. .)) )
    # sent_id = (2
    (TOP (NN alone)) (ROOT (NP (NN a)) (NP (NN b))) ((X (-NONE- *)))"""
    assert flat(text) == [
        "(S (ADVP (RB up)) (NP (-LRB- -LRB-) (# #)) (. .))",
        "(ROOT (NN alone))",
        "(ROOT (NP (NN a)) (NP (NN b)))",
    ]


def test_layout_and_the_case_of_labels_do_not_matter():
    assert flat("\n\n" + TREES.lower().replace(" (", "\n\t(")) == flat(TREES)


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ("(S (NP (NN a))", "line 5 is never closed"),
        ("(S (NN a)))", "line 5 starts with '\\)'"),
        ("<html>", "line 5 starts with '<html>'"),
        ("(S the (NN dog))", "line 5 has a word without a tag"),
        ("(S (dog))", "line 5 has \\(dog\\), which lacks a tag or a word"),
        ("(S " * 100_000, "nested more than 200 deep"),
        ("(S" + " (NN a)" * 401 + ")", "more than 400 words"),
    ],
    ids=range(7),
)
def test_a_bad_tree_is_named_by_its_line(tail, message, write):
    folder = write("treebank")
    (folder / "dev.ptb").write_text(TREES + tail)
    with pytest.raises(DataError, match=f"dev.ptb: .*{message}"):
        parsing.SPANS(folder.parent)


def test_a_tree_at_the_limits_loads(write):
    folder = write("treebank")
    (folder / "dev.ptb").write_text("(S (NN a) (NN b) " * 199 + "(NN c) (NN d)" + ")" * 199)
    assert parsing.SPANS(folder.parent).validation[1].tolist() == [400]
    assert len(parsing.LINEARISED(folder.parent).validation[1]) == 400 + 2 * 199 + 1


def test_where_a_treebank_is_looked_for(write, tmp_path):
    with pytest.raises(DataError, match=r"manual.treebank.train.ptb is missing"):
        parsing.SPANS(None)
    write("treebank", source.manual_dir() / "wsj")
    assert len(parsing.SPANS(None).train[1]) == 40
    (write("treebank", tmp_path / "gum") / "test.ptb").write_text("\n")
    with pytest.raises(DataError, match=r"test.ptb: it holds no trees"):
        parsing.SPANS(tmp_path)


def test_spans(write):
    folder = write("treebank")
    (folder / "test.ptb").write_text("(S (VP (VB look) (UCP (XX yonder))))")
    splits = parsing.SPANS(folder.parent)
    x, lengths = splits.test
    names = splits.vocabularies
    assert [names["words"][i] for i in x["words"][0]] == ["(start)", "look", "(unknown)", "(stop)"]
    assert [names["tags"][i] for i in x["tags"][0]] == ["(start)", "VB", "(unknown)", "(stop)"]
    assert (x["counts"].tolist(), lengths.tolist()) == ([[0, 10, 0, 0]], [2])
    spans = {(left, right, names["chains"][label]) for left, right, label in x["spans"][0]}
    assert spans == {(0, 2, "S VP"), (1, 2, "UCP")}
    assert "UCP" not in names["labels"]


def test_linearised_trees(write):
    folder = write("treebank")
    (folder / "test.ptb").write_text("(S (NP (NNS Cats) (CD 42)) (UCP (VBG Purring)))")
    splits = parsing.LINEARISED(folder.parent)
    tokens = " ".join(splits.vocabularies["tokens"][i] for i in splits.test[1])
    assert tokens == "(S (NP cats (number) )NP (unknown) (A*ing) (unknown) )S <eos>"


def test_real_gum_agrees_with_nltk(real):
    root = real("gum")
    splits = parsing.SPANS(root / "gum")
    assert [len(y) for _, y in (splits.train, splits.validation, splits.test)] == [3707, 438, 491]
    trees = nltk.Tree.fromstring("(ALL " + (root / "gum/dev.ptb").read_text("utf-8") + ")")
    assert splits.validation[1].tolist() == [len(tree.leaves()) for tree in trees]
