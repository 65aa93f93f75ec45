import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model_zoo
from model_zoo.data import text


def spelled(splits, ids):
    return [splits.vocabularies["tokens"][i] for i in ids]


def test_ptb_ends_each_line_with_a_token(write):
    splits = text.PTB(write("ptb").parent)
    assert spelled(splits, splits.train[0][:6]) == ["a", "b", "<unk>", "<eos>", "b", "a"]
    assert spelled(splits, splits.validation[1][-3:]) == ["b", "a", "<eos>"]
    assert spelled(splits, splits.test[1][:2]) == ["<unk>", "<eos>"]


def test_real_ptb_has_the_published_counts(real):
    splits = text.PTB(real("ptb"))
    counts = [len(y) + 1 for _, y in (splits.train, splits.validation, splits.test)]
    assert counts == [929_589, 73_760, 82_430]
    assert len(splits.vocabularies["tokens"]) == 10_000


def test_real_war_and_peace_is_modelled_byte_for_byte(real):
    root = real("war_and_peace")
    splits = text.WAR_AND_PEACE(root)
    parts = [np.r_[x[:1], y] for x, y in (splits.train, splits.validation, splits.test)]
    book = "".join(spelled(splits, np.concatenate(parts))).encode("latin-1")
    assert book == (root / "war_and_peace/warpeace_input.txt").read_bytes()
    assert [len(part) for part in parts] == [2_606_598, 325_824, 325_824]
    assert len(splits.vocabularies["tokens"]) == 87


@pytest.mark.parametrize("name", ["ptb", "war_and_peace"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_saving_a_file_again_changes_nothing(name, encoding, newline, write):
    source, folder = getattr(text, name.upper()), write(name)
    expected = source(folder.parent)
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8-sig") + "\n\n", encoding, newline=newline)
    np.testing.assert_equal(vars(source(folder.parent)), vars(expected))


@pytest.mark.parametrize("name", ["ptb", "war_and_peace"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:50].encode(), "words, and the published file has"),
        (lambda content: content.upper().encode(), "letters or line breaks differ"),
        (lambda content: content.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_file_is_refused(name, damage, message, write):
    path = min(write(name).iterdir())
    path.write_bytes(damage(path.read_text("utf-8-sig")))
    with pytest.raises(model_zoo.DataError, match=f"{path.name}: .*{message}.*Replace it with"):
        getattr(text, name.upper())(path.parent)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 6), st.none() | st.integers(1, 20))
def test_streams_go_on_from_batch_to_batch_and_hold_each_token_once(count, steps, size, limit):
    tokens = np.arange(count + 1)
    x, y = text.in_streams(steps, (tokens[:-1], tokens[1:]), limit, size)
    assert x.shape == y.shape and len(x) % size == 0
    by_stream = np.concatenate([y[stream::size].ravel() for stream in range(size)])
    kept = min(count, limit * steps) if limit else count
    assert by_stream[by_stream != text.PADDING].tolist() == list(range(1, kept + 1))
    assert (x + 1 == y)[y != text.PADDING].all()
    assert (y[-size:] != text.PADDING).any()
