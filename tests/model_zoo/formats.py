"""Writers for the publishers' file formats, from their descriptions, and made-up content."""

import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

TREES = """\
(ROOT (S (NP-SBJ (DT the) (NN dog)) (VP (VBZ sees) (NP (DT a) (JJ small) (NN cat))) (. .)))
(ROOT (S (NP-SBJ (NNS cats)) (VP (VBP sleep)) (. .)))
(ROOT (S (VP (VB look) (PRT (RP out)))))
(ROOT (NP (NN introduction)))
"""


def random_images(shape, classes, counts=(20, 10)):
    """{split: (images, labels)}"""
    random = np.random.default_rng(0)
    return {
        split: (
            random.integers(256, size=(n, *shape), dtype="u1"),
            random.integers(classes, size=n),
        )
        for split, n in zip(("train", "test"), counts, strict=True)
    }


def _tar(path, members):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def _names(count):
    return "".join(f"class{n}\n" for n in range(count)).encode()


def idx(folder, splits):
    for prefix, (images, labels) in zip(("train", "t10k"), splits.values(), strict=True):
        pixels = struct.pack(">4I", 2051, len(images), 28, 28) + images.tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        classes = struct.pack(">2I", 2049, len(labels)) + bytes(labels.tolist())
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(classes))


def _cifar_records(split, coarse=b""):
    return [
        coarse + bytes([label]) + b"".join(image[:, :, colour].tobytes() for colour in range(3))
        for image, label in zip(*split, strict=True)
    ]


def cifar10(folder, splits):
    train = _cifar_records(splits["train"])
    each = len(train) // 5
    # The published archive is not in the order of its names either.
    files = {f"data_batch_{n + 1}.bin": train[n * each :][:each] for n in (3, 0, 4, 2, 1)}
    files |= {"test_batch.bin": _cifar_records(splits["test"]), "batches.meta.txt": [_names(10)]}
    members = {f"cifar-10-batches-bin/{name}": b"".join(parts) for name, parts in files.items()}
    _tar(folder / "cifar-10-binary.tar.gz", members)


def cifar100(folder, splits):
    files = {f"{name}.bin": b"".join(_cifar_records(splits[name], b"\7")) for name in splits}
    files |= {"coarse_label_names.txt": _names(20), "fine_label_names.txt": _names(100)}
    _tar(folder / "cifar-100-binary.tar.gz", {f"cifar-100-binary/{n}": files[n] for n in files})


def stl10(folder, splits):
    files = {"class_names.txt": _names(10), "unlabeled_X.bin": bytes(3 * 96 * 96)}
    for name, (images, labels) in splits.items():
        files[f"{name}_X.bin"] = b"".join(image.tobytes(order="F") for image in images)
        files[f"{name}_y.bin"] = bytes((labels + 1).tolist())
    _tar(folder / "stl10_binary.tar.gz", {f"stl10_binary/{n}": files[n] for n in files})


def tiny_imagenet(folder):
    """Three classes of four, and two test images, all flat grey: 60 x class + 10 x number."""

    def jpeg(label, number):
        file = io.BytesIO()
        image = Image.new("L", (64, 64), 60 * label + 10 * number)
        image.convert("RGB" if number else "L").save(file, "JPEG", quality=100)
        return file.getvalue()

    files = {
        f"train/n{label}/images/n{label}_{number}.JPEG": jpeg(label, number)
        for label in (2, 0, 1)
        for number in (0, 1, 10, 2)
    }
    files |= {"val/images/val_0.JPEG": jpeg(2, 3), "val/images/val_1.JPEG": jpeg(0, 3)}
    files["val/val_annotations.txt"] = "val_0.JPEG\tn2\t0\t0\t9\t9\nval_1.JPEG\tn0\t0\t0\t9\t9\n"
    files["wnids.txt"] = "n2\nn0\nn1\n"
    with zipfile.ZipFile(folder / "tiny-imagenet-200.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(f"tiny-imagenet-200/{name}", content)


def treebank(folder):
    for name, copies in (("train", 10), ("dev", 1), ("test", 1)):
        (folder / f"{name}.ptb").write_text(TREES * copies)


# The data set's name: its writer, image shape and number of classes.
IMAGE_SETS = {
    "mnist": (idx, (28, 28, 1), 10),
    "fashion_mnist": (idx, (28, 28, 1), 10),
    "cifar10": (cifar10, (32, 32, 3), 10),
    "cifar100": (cifar100, (32, 32, 3), 100),
    "stl10": (stl10, (96, 96, 3), 10),
}
