import keras
import numpy as np
import pytest

from model_zoo import Splits
from model_zoo.models.pixels import Augment, standardised

pytestmark = pytest.mark.every_backend
to_numpy = keras.ops.convert_to_numpy


@pytest.mark.parametrize(("shift", "flip"), [(2, True), (1, False), (0, True)])
def test_each_image_gets_its_own_crop_and_all_crops_occur(shift, flip):
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).integers(1, 256, (800, 5, 6, 3), dtype="uint8")
    outputs = to_numpy(Augment(shift, flip)(images, training=True))
    padded = np.pad(images, [(0, 0), (shift, shift), (shift, shift), (0, 0)])
    crops = [
        padded[:, top : top + 5, left : left + 6][:, :, ::direction]
        for top in range(2 * shift + 1)
        for left in range(2 * shift + 1)
        for direction in ((1, -1) if flip else (1,))
    ]
    matches = (np.stack(crops) == outputs).all(axis=(2, 3, 4))
    assert (matches.sum(axis=0) == 1).all()
    assert matches.any(axis=1).all()


def test_augmentation_is_seeded_moves_on_and_touches_training_only():
    images = np.random.default_rng(0).integers(256, size=(8, 9, 9, 3), dtype="uint8")

    def two_batches():
        keras.utils.set_random_seed(3)
        layer = Augment(4)
        np.testing.assert_equal(to_numpy(layer(images)), images)
        return [to_numpy(layer(images, training=True)) for _ in range(2)]

    first, second = two_batches()
    assert (first != second).any()
    np.testing.assert_equal(two_batches(), [first, second])


def test_standardising_uses_the_training_images_only():
    images = np.random.default_rng(0).integers([10, 100, 250], size=(30, 4, 4, 3), dtype="uint8")
    model = keras.Model(*standardised(Splits(train=(images, None), test=(None, None)), shift=1))
    expected = (images - images.mean(axis=(0, 1, 2))) / images.std(axis=(0, 1, 2))
    np.testing.assert_allclose(to_numpy(model(images)), expected, atol=1e-5)
