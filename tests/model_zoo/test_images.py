import gzip
import shutil

import numpy as np
import pytest

from model_zoo import DataError
from model_zoo.data import images
from tests.model_zoo import formats

pytestmark = pytest.mark.filterwarnings("ignore:This copy")
SETS = [*formats.IMAGE_SETS, "tiny_imagenet"]


def load(folder):
    return getattr(images, folder.name.upper())(folder.parent)


@pytest.mark.parametrize("name", formats.IMAGE_SETS)
def test_reads_what_was_written(name, write):
    with pytest.warns(UserWarning, match=f"{name} has 20 of the .* train examples"):
        splits = load(write(name))
    for split, written in formats.random_images(*formats.IMAGE_SETS[name][1:]).items():
        x, y = getattr(splits, split)
        assert (x.dtype, y.dtype) == (np.uint8, np.int32)
        np.testing.assert_equal((x, y), written)


def test_tiny_imagenet_takes_turns_by_class(write):
    splits = load(write("tiny_imagenet"))
    assert splits.train[1].tolist() == [0, 1, 2] * 4
    greys = [60 * label + 10 * number for number in (0, 1, 2, 10) for label in range(3)]
    assert splits.train[0][:, 9, 9, 2].tolist() == greys
    assert (splits.test[1].tolist(), splits.test[0][:, 0, 0, 0].tolist()) == ([2, 0], [150, 30])


def test_real_mnist(real):
    splits = images.MNIST(real("mnist"))
    assert splits.train[1][:5].tolist() == [5, 0, 4, 1, 9]
    assert splits.test[1][:5].tolist() == [7, 2, 1, 0, 4]
    assert splits.train[0].mean() / 255 == pytest.approx(0.1307, abs=1e-4)


def test_real_tiny_imagenet_sample(real, tmp_path):
    sample = real("samples") / "samples/tiny-imagenet-200-sample.zip"
    shutil.copyfile(sample, tmp_path / "tiny-imagenet-200.zip")
    splits = images.TINY_IMAGENET(tmp_path)
    assert splits.train[1].tolist() == list(range(200)) * 2
    assert splits.test[0].shape == (200, 64, 64, 3)


def test_mnist_is_not_taken_for_fashion_mnist(real):
    with pytest.raises(DataError, match="are not those of fashion_mnist"):
        images.FASHION_MNIST(real("mnist") / "mnist")


DAMAGE = {
    "missing": None,
    "empty": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "without its end": lambda content: content[:-6],
    "a web page": lambda content: b"<html>404</html>",
    "another archive": lambda content: gzip.compress(bytes(2048)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", SETS)
def test_a_bad_file_is_named_with_its_address(name, damage, write):
    folder = write(name)
    load(folder)  # A good copy in the cache must not hide the damage.
    path = min(folder.iterdir())
    if DAMAGE[damage]:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(DataError) as raised:
        load(folder)
    assert str(path) in str(raised.value)
    assert getattr(images, name.upper()).urls[path.name] in str(raised.value)


def test_labels_must_fit_the_images(write):
    folder = write("mnist")
    splits = formats.random_images((28, 28, 1), 10)
    pixels, labels = splits["test"]
    for wrong, message in ((labels[1:], "9 labels for 10"), (labels + 10, "outside the 10")):
        formats.idx(folder, splits | {"test": (pixels, wrong)})
        with pytest.raises(DataError, match=f"t10k-labels.*{message}"):
            load(folder)
