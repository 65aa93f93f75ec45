import shutil
from dataclasses import replace

import numpy as np
import pytest

from model_zoo.data import cache, images

pytestmark = pytest.mark.filterwarnings("ignore:This copy")


def test_files_are_decoded_once_and_stored_once(write, tmp_path):
    root = write("mnist").parent
    first = images.MNIST(root)
    np.testing.assert_equal(replace(images.MNIST, read=None)(root).train, first.train)
    stored = set(cache.home().rglob("*.npy"))
    images.MNIST(shutil.copytree(root, tmp_path / "copy"))
    assert set(cache.home().rglob("*.npy")) == stored


def test_changing_loaded_arrays_leaves_the_cache_alone(write):
    root = write("mnist").parent
    images.MNIST(root).train[0][:] = 0
    assert images.MNIST(root).train[0].any()


@pytest.mark.parametrize("pattern", ["*.npy", "*.json"])
@pytest.mark.parametrize("length", [0, 140])
def test_a_damaged_cache_is_rebuilt(write, pattern, length):
    root = write("mnist").parent
    expected = images.MNIST(root).train[0].copy()
    for path in cache.home().rglob(pattern):
        path.write_bytes(path.read_bytes()[:length])
    np.testing.assert_equal(images.MNIST(root).train[0], expected)


def test_an_unusable_cache_folder_only_warns(write):
    cache.home().write_text("a file in the way")
    with pytest.warns(UserWarning, match="KERAS_DEMON_CACHE"):
        assert len(images.MNIST(write("mnist").parent).train[0]) == 20
