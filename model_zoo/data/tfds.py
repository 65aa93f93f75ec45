"""Examples through tensorflow-datasets, with builders for the sets that it lacks."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
import requests
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core import hashing
from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

from model_zoo.data.files import Examples, manual_dir, tfds_home
from model_zoo.splits import DataError

# How long a host has to answer. tensorflow-datasets itself would retry for minutes.
PATIENCE_SECONDS = 5.0

_FAILURES = (
    DataError,
    OSError,
    tfds.download.DownloadError,
    NonMatchingChecksumError,
    tf.errors.OpError,
)


class Source(Protocol):
    """What this module needs of a data set."""

    @property
    def name(self) -> str: ...
    @property
    def urls(self) -> Mapping[str, str | None]: ...
    def from_files(self, paths: Mapping[str, Path]) -> Examples: ...
    def by_hand(self) -> str: ...


class _Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Prepares a `Source` with the zoo's own reader, so that both routes agree."""

    VERSION = tfds.core.Version("1.0.0")
    source: Source  # `read` sets it.

    def _features(self) -> dict[str, Any]:
        return {"text": tfds.features.Text()}

    def _info(self) -> tfds.core.DatasetInfo:
        features = tfds.features.FeaturesDict(self._features())
        return tfds.core.DatasetInfo(builder=self, description=self.__doc__, features=features)

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Any]:
        paths = {name: manual_dir() / name for name in self.source.urls}
        for name, url in _to_download(self.source).items():
            paths[name] = Path(manager.download(url))
        examples = self.source.from_files(paths)
        return {name: self._generate_examples(split) for name, split in examples.items()}

    def _generate_examples(self, split: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, values in enumerate(zip(*split.values(), strict=True)):
            yield index, dict(zip(split, values, strict=True))


class Ptb(_Builder):
    """Mikolov's Penn Treebank text: one example a split, a sentence a line."""


class WarAndPeace(_Builder):
    """Karpathy's copy of War and Peace, as one example."""


class TinyImagenet(_Builder):
    """Stanford's Tiny ImageNet. The labelled validation folder is the test split."""

    def _features(self) -> dict[str, Any]:
        return {
            "image": tfds.features.Image(shape=(64, 64, 3)),
            "label": tfds.features.ClassLabel(num_classes=200),
        }


def read(source: Source) -> Examples:
    """Download and prepare a data set if need be, and return it in the publisher's order."""
    _leave_the_gpus()
    builder = tfds.builder_cls(source.name)(data_dir=tfds_home())
    try:
        if not builder.is_prepared():
            _prepare(builder, source)
        splits = {"train", "validation", "test"} & set(builder.info.splits)
        return {name: _read_split(builder, name) for name in sorted(splits)}
    except _FAILURES as error:
        raise DataError(
            f"tensorflow-datasets could not provide {source.name} in {tfds_home()}: {error}\n"
            f"Try again once that is mended. {source.by_hand()}"
        ) from error


def _leave_the_gpus() -> None:
    """TensorFlow would claim nearly all their memory, which JAX or torch is about to need."""
    if keras.config.backend() != "tensorflow":
        with contextlib.suppress(RuntimeError):  # The user's own code has started TensorFlow.
            tf.config.set_visible_devices([], "GPU")


def _prepare(builder: tfds.core.DatasetBuilder, source: Source) -> None:
    for url in _to_download(source).values():
        _check_reachable(url)
    if isinstance(builder, _Builder):
        builder.source = source
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with tempfile.TemporaryDirectory() as scratch:
        # Our builders give it no checksums, so it would keep a wrong download for ever.
        downloads = scratch if isinstance(builder, _Builder) else None
        builder.download_and_prepare(download_dir=downloads, download_config=config)


def _to_download(source: Source) -> dict[str, Any]:
    return {name: url for name, url in source.urls.items() if not (manual_dir() / name).exists()}


def _check_reachable(url: str) -> None:
    answer: Future[None] = Future()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * PATIENCE_SECONDS) as response:
                response.raise_for_status()
            answer.set_result(None)
        except OSError as error:
            answer.set_exception(error)

    # A socket's timeout does not cover the name look-up; a thread's does.
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer.result(PATIENCE_SECONDS)
    except TimeoutError:
        raise OSError(f"{url} did not answer in {PATIENCE_SECONDS:g} seconds") from None


def _read_split(builder: tfds.core.DatasetBuilder, name: str) -> dict[str, np.ndarray]:
    count = builder.info.splits[name].num_examples
    # Examples are stored in the order of a hash of their key, which is their original index.
    original = np.array(sorted(range(count), key=hashing.Hasher(name).hash_key))
    features = builder.info.features
    dtypes = {"image": np.uint8, "label": np.int32, "text": object}
    arrays = {
        key: np.empty((count, *features[key].shape), dtype)
        for key, dtype in dtypes.items()
        if key in features
    }
    in_file_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    chunk = 256
    stored = builder.as_dataset(name, read_config=in_file_order).batch(chunk)
    for number, batch in enumerate(stored.as_numpy_iterator()):
        for key, array in arrays.items():
            array[original[number * chunk : (number + 1) * chunk]] = batch[key]
    return arrays
