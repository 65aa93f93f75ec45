import os
from pathlib import Path

import pytest

from model_zoo.data import text
from tests.model_zoo import formats

PTB = {"train": "a b <unk>\nb a a\n" * 40, "valid": "b a\n" * 20, "test": "a <unk>\n" * 20}
BOOK = "\ufeff" + "Well, Prince, so Genoa\r\n\r\nand Lucca, vous \xeates\r\n" * 30 + "The end."


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_DEMON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write(name)` makes a small data set in its publisher's format, and gives its folder."""

    def publish(path, content, as_read):
        path.write_bytes(content.encode())
        monkeypatch.setitem(text.PUBLISHED, path.name, text.fingerprint(as_read))

    def write(name, folder=None):
        folder = folder or tmp_path / "data" / name
        folder.mkdir(parents=True, exist_ok=True)
        if name in formats.IMAGE_SETS:
            writer, shape, classes = formats.IMAGE_SETS[name]
            writer(folder, formats.random_images(shape, classes))
        elif name == "ptb":
            for split, content in PTB.items():
                publish(folder / f"ptb.{split}.txt", content, content.strip())
        elif name == "war_and_peace":
            publish(folder / "warpeace_input.txt", BOOK, BOOK)
        else:
            getattr(formats, name)(folder)
        return folder

    return write


@pytest.fixture
def real():
    """`real(name)` gives the data folder, or skips the test if that set is not in it."""
    root = Path(os.environ.get("KERAS_DEMON_DATA") or Path(__file__).parents[3] / "shared/data")

    def real(name):
        if not (root / name).exists():
            pytest.skip(f"needs {name} under $KERAS_DEMON_DATA")
        return root

    return real
