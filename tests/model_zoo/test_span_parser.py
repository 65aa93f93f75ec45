import keras
import numpy as np
import pytest
from keras import ops

import model_zoo
from model_zoo.models import brackets, transitions
from model_zoo.splits import rows

PROBLEM = model_zoo.get("span-parser")
to_numpy = ops.convert_to_numpy


def random_tree(random, left, right):
    """(left, right, label) spans of any arity."""
    spans = [(left, right, random.integers(1, 9))]
    if right - left > 1:
        inner = range(left + 1, right)
        cuts = sorted(random.choice(inner, random.integers(1, min(len(inner), 3) + 1), False))
        for start, end in zip([left, *cuts], [*cuts, right], strict=True):
            if end - start > 1 or random.random() < 0.5:
                spans += random_tree(random, start, end)
    return spans


@pytest.mark.every_backend
@pytest.mark.parametrize("mistakes", [0, 5])
def test_the_oracle_recovers_every_span_that_is_still_within_reach(mistakes):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 13, size=60).astype("int32")
    trees = [random_tree(random, 0, length) for length in lengths]
    gold = np.array([tree + [(0, 0, 0)] * (24 - len(tree)) for tree in trees], "int32")
    gold, guesses = map(ops.convert_to_tensor, (gold, random.random((23, 60, 1)) < 0.6))

    def policy(states, step):
        return ops.where(step < mistakes, guesses[step], transitions.oracle(states, gold)[0])

    states = transitions.follow(policy, ops.convert_to_tensor(lengths), 12)
    labels = to_numpy(transitions.oracle(states, gold)[1])
    for tree, n, visited, found in zip(trees, lengths, to_numpy(states), labels, strict=True):
        tops = [(b, c) for _, b, c in visited[: 2 * n - 1]]
        assert len(set(tops)) == 2 * n - 1 and tops[-1] == (0, n)
        assert not any(a < c < b < d for a, b in tops for c, d in tops)
        # A span is lost if the guesses made one that crosses it, or passed over its end.
        early = tops[: mistakes + 1]
        reachable = {
            (left, right, label)
            for left, right, label in tree
            if (left, right) in early
            or (right >= early[-1][1] and not any(a < left < b for a, b in early))
        }
        assert {
            (*top, label) for top, label in zip(tops, found, strict=False) if label
        } == reachable


def test_brackets_follow_evalb():
    tags = ["``", "NN", "VB", "RP", "."]
    spans = [(0, 5, "ROOT S"), (0, 2, "NP NP"), (3, 4, "PRT"), (4, 5, "X"), (2, 4, "")]
    assert brackets.brackets(spans, tags) == {(0, 3, "S"): 1, (0, 1, "NP"): 2, (2, 3, "ADVP"): 1}


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_loss_and_f1_of_a_parser_that_always_combines_and_says_np(write):
    splits = PROBLEM.load(write("treebank").parent)
    model = PROBLEM.build("sgd", splits)
    labels = splits.vocabularies["labels"]
    parser = model.get_layer("parser")
    parser.structure_head.layers[-1].bias.assign(np.log([0.75, 0.25]))
    parser.label_head.layers[-1].bias.assign(np.log(2) * (np.array(labels) == "NP"))
    cats_sleep = rows(splits.test, slice(1, 2))
    # It visits cats, sleep, cats sleep, "." and the whole; only the first is an NP. Its one free
    # choice, after "sleep", is to combine, which is right: nothing longer starts at "sleep".
    loss = -np.log(0.75) - np.log(2) + 5 * np.log(len(labels) + 1)
    assert model.test_on_batch(*cats_sleep) == pytest.approx(10 * loss, rel=1e-5)
    # Predicted: NP over cats, sleep, and twice over both. Gold: NP, VP and S.
    assert PROBLEM.evaluate(model, cats_sleep) == pytest.approx(100 * 2 * 1 / (4 + 3))


def test_a_sentence_scores_the_same_whatever_shares_its_batch(write):
    splits = PROBLEM.load(write("treebank").parent)
    model = PROBLEM.build("sgd", splits)
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.1, weight.shape) for weight in model.weights])
    alone = [model(rows(splits.test, [row])[0])[0] for row in range(4)]
    np.testing.assert_allclose(model(splits.test[0]), alone, rtol=1e-4)


@pytest.mark.slow
def test_it_learns_a_small_treebank_exactly(write):
    splits = PROBLEM.load(write("treebank").parent)
    keras.utils.set_random_seed(0)
    model = PROBLEM.build(keras.optimizers.Adam(0.002, **PROBLEM.clipping), splits)
    model.fit(*splits.train, batch_size=10, epochs=80, verbose=0)
    assert PROBLEM.evaluate(model, splits.test) == 100
