"""The image data sets: uint8 images of (height, width, channels), and int32 labels."""

import gzip
import io
import math
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from model_zoo.data.files import Examples, Files
from model_zoo.data.source import Source
from model_zoo.splits import Split, Splits


def labelled_images(examples: Examples) -> Splits:
    train, test = ((examples[name]["image"], examples[name]["label"]) for name in ("train", "test"))
    return Splits(train=train, test=test)


def with_labels_as_input(split: Split, limit: int | None, batch_size: int) -> Split:
    """For a model whose loss needs the label inside the network."""
    images, labels = (array[:limit] for array in split)
    return {"image": images, "label": labels}, labels


def _labelled(images: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    if len(images) != len(labels) or not len(labels):
        raise ValueError(f"there are {len(labels):,} labels for {len(images):,} images")
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(f"it has labels outside the {classes} classes")
    return {"image": np.ascontiguousarray(images), "label": labels.astype(np.int32)}


def _idx_array(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """An array in MNIST's format: type and rank, the dimensions, then the bytes."""
    with gzip.open(path) as file:
        header = file.read(8 + 4 * len(item_shape))
        count = int.from_bytes(header[4:8])
        expected = struct.pack(
            f">{len(item_shape) + 2}I", 0x801 + len(item_shape), count, *item_shape
        )
        if header != expected or count > 60_000:
            raise ValueError(f"it is not an idx file of up to 60,000 items of shape {item_shape}")
        length = count * math.prod(item_shape)
        content = file.read(length + 1)
    if len(content) != length:
        raise ValueError(f"its length does not match the {count:,} items that it declares")
    return np.frombuffer(content, np.uint8).reshape(count, *item_shape)


def _read_idx(files: Files) -> Examples:
    examples = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        with files.reading(f"{prefix}-images-idx3-ubyte.gz") as path:
            images = _idx_array(path, (28, 28))[..., None]
        with files.reading(f"{prefix}-labels-idx1-ubyte.gz") as path:
            examples[split] = _labelled(images, _idx_array(path, ()), classes=10)
    return examples


def _tar_records(
    path: Path, wanted: Mapping[str, tuple[int, int]]
) -> Iterator[tuple[str, np.ndarray]]:
    """The members `{name: (most records, bytes a record)}`, in one pass and without unpacking."""
    missing = dict(wanted)
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in missing and member.isfile():
                most, width = missing.pop(name)
                if member.size % width or member.size > most * width:
                    raise ValueError(f"{name} is not up to {most:,} records of {width:,} bytes")
                records = np.empty((member.size // width, width), np.uint8)
                for block in np.array_split(records, 64):
                    if stream.readinto(block.reshape(-1).data) != block.size:
                        raise ValueError(f"{name} is cut short")
                yield name, records
        while stream.read(2**20):  # gzip's checksum is at the very end.
            pass
    if missing:
        raise ValueError(f"it lacks {', '.join(missing)}")


def _read_cifar(train: list[str], test: str, classes: int, files: Files) -> Examples:
    """A record is its labels, of which the last is the fine one, then three colour planes."""
    width = 3072 + (1 if classes == 10 else 2)
    wanted = dict.fromkeys(train, (50_000 // len(train), width)) | {test: (10_000, width)}
    with files.reading(*files.paths) as path:
        members = dict(_tar_records(path, wanted))
        examples = {}
        for split, names in (("train", train), ("test", [test])):
            labels = np.concatenate([members[name][:, -3073] for name in names])
            images, start = np.empty((len(labels), 32, 32, 3), np.uint8), 0
            for name in names:
                planes = members.pop(name)[:, -3072:].reshape(-1, 3, 32, 32)
                images[start : start + len(planes)] = planes.transpose(0, 2, 3, 1)
                start += len(planes)
            examples[split] = _labelled(images, labels, classes)
    return examples


def _read_stl10(files: Files) -> Examples:
    """Colour planes are stored column by column, and labels count from 1."""
    wanted: dict[str, tuple[int, int]] = {}
    for split, count in STL10.sizes.items():
        wanted |= {f"{split}_X.bin": (count, 3 * 96 * 96), f"{split}_y.bin": (count, 1)}
    with files.reading(*files.paths) as path:
        members = dict(_tar_records(path, wanted))
        return {
            split: _labelled(
                members.pop(f"{split}_X.bin").reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1),
                members.pop(f"{split}_y.bin").ravel().astype(np.int32) - 1,
                classes=10,
            )
            for split in STL10.sizes
        }


def _read_tiny_imagenet(files: Files) -> Examples:
    """Training images take turns by class, so that any slice of them is balanced."""
    with files.reading(*files.paths) as path, zipfile.ZipFile(path) as archive:

        def member(name: str) -> bytes:
            try:
                entry = archive.getinfo(f"tiny-imagenet-200/{name}")
            except KeyError:
                raise ValueError(f"it lacks tiny-imagenet-200/{name}") from None
            if entry.file_size > 2**20:
                raise ValueError(f"{name} is over 1 MiB")
            return archive.read(entry)

        classes = {name: i for i, name in enumerate(sorted(member("wnids.txt").decode().split()))}
        pattern = re.compile(r"tiny-imagenet-200/(train/(\w+)/images/\w+_(\d+)\.JPEG)")
        found = filter(None, map(pattern.fullmatch, archive.namelist()))
        train = [(m[1], m[2]) for m in sorted(found, key=lambda m: (int(m[3]), m[2]))]
        notes = filter(None, map(str.split, member("val/val_annotations.txt").decode().split("\n")))
        test = [(f"val/images/{name}", label) for name, label, *_ in notes]
        return {
            split: _labelled(
                _decode([name for name, _ in listed], member, TINY_IMAGENET.sizes[split]),
                np.array([classes.get(label, -1) for _, label in listed]),
                classes=200,
            )
            for split, listed in (("train", train), ("test", test))
        }


def _decode(names: list[str], member: Callable[[str], bytes], most: int) -> np.ndarray:
    from PIL import Image

    if len(names) > most:
        raise ValueError(f"a split has {len(names):,} images, not {most:,}")
    images = np.empty((len(names), 64, 64, 3), np.uint8)
    for index, name in enumerate(names):
        image = Image.open(io.BytesIO(member(name)), formats=["JPEG"])
        if image.size != (64, 64):
            raise ValueError(f"{name} is not 64 x 64 pixels")
        images[index] = np.asarray(image.convert("RGB"))
    return images


def _source(
    name: str,
    site: str,
    files: list[str],
    read: Callable[[Files], Examples],
    sizes: tuple[int, int],
    digest: str | None = None,
) -> Source:
    return Source(
        name=name,
        urls={file: site + file for file in files},
        read=read,
        encode=labelled_images,
        sizes={"train": sizes[0], "test": sizes[1]},
        digest=digest,
    )


_IDX_FILES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
MNIST = _source(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    _IDX_FILES,
    _read_idx,
    (60_000, 10_000),
    digest="8f9bf8f88c660911",
)
FASHION_MNIST = _source(
    "fashion_mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    _IDX_FILES,
    _read_idx,
    (60_000, 10_000),
    digest="33935f0180d3be9a",
)
CIFAR10 = _source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    ["cifar-10-binary.tar.gz"],
    partial(_read_cifar, [f"data_batch_{n}.bin" for n in range(1, 6)], "test_batch.bin", 10),
    (50_000, 10_000),
    digest="b10a62595fe2ccc3",
)
CIFAR100 = _source(
    "cifar100",
    "https://www.cs.toronto.edu/~kriz/",
    ["cifar-100-binary.tar.gz"],
    partial(_read_cifar, ["train.bin"], "test.bin", 100),
    (50_000, 10_000),
)
STL10 = _source(
    "stl10",
    "http://ai.stanford.edu/~acoates/stl10/",
    ["stl10_binary.tar.gz"],
    _read_stl10,
    (5_000, 8_000),
)
TINY_IMAGENET = _source(
    "tiny_imagenet",
    "http://cs231n.stanford.edu/",
    ["tiny-imagenet-200.zip"],
    _read_tiny_imagenet,
    (100_000, 10_000),
)
