"""The route through tensorflow-datasets, on local files and a loopback server."""

import http.server
import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest
import tensorflow_datasets
from tensorflow_datasets.core.download import checksums
from tensorflow_datasets.image_classification import mnist

import model_zoo.data
from model_zoo import DataError
from model_zoo.data import cache, images, source, text, tfds

pytestmark = pytest.mark.filterwarnings("ignore:This copy")
STOCK = [images.MNIST, images.FASHION_MNIST, images.CIFAR10, images.CIFAR100, images.STL10]
OURS = [images.TINY_IMAGENET, text.PTB, text.WAR_AND_PEACE]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host == "127.0.0.1", f"tried to reach {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def point_at(monkeypatch):
    def point_at(data_set, port):
        for name in data_set.urls:
            monkeypatch.setitem(data_set.urls, name, f"http://127.0.0.1:{port}/{name}")

    return point_at


@pytest.fixture
def server(tmp_path):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("data_set", STOCK, ids=lambda data_set: data_set.name)
def test_addresses_are_those_of_the_stock_builders(data_set):
    published = tensorflow_datasets.builder_cls(data_set.name).url_infos
    assert data_set.urls == {info.filename: url for url, info in published.items()}


@pytest.mark.parametrize("data_set", STOCK + OURS, ids=lambda data_set: data_set.name)
def test_both_routes_give_the_same_examples_stored_once(data_set, write, monkeypatch):
    folder = write(data_set.name, source.manual_dir())
    if data_set in STOCK:
        local = {url: checksums.compute_url_info(folder / n) for n, url in data_set.urls.items()}
        monkeypatch.setattr(tensorflow_datasets.builder_cls(data_set.name), "url_infos", local)
        monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 20)
        monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 10)
    # Several shards, as the real sets have.
    config = partial(
        tensorflow_datasets.download.DownloadConfig, max_shard_size=8000, min_shard_size=1
    )
    monkeypatch.setattr(tensorflow_datasets.download, "DownloadConfig", config)
    from_files = data_set(folder)
    stored = set(cache.home().rglob("*.npy"))
    np.testing.assert_equal(vars(data_set(None)), vars(from_files))
    assert set(cache.home().rglob("*.npy")) == stored
    assert any((source.tfds_home() / data_set.name).rglob("*.tfrecord*"))


def test_a_download_is_needed_once(write, server, point_at, tmp_path, monkeypatch):
    expected = text.PTB(write("ptb", tmp_path / "site"))
    point_at(text.PTB, server.server_port)
    np.testing.assert_equal(vars(text.PTB(None)), vars(expected))
    monkeypatch.setenv("KERAS_DEMON_CACHE", str(tmp_path / "new cache"))
    monkeypatch.setattr(tfds.requests, "get", None)
    np.testing.assert_equal(vars(text.PTB(None)), vars(expected))


def test_a_wrong_download_is_refused_and_a_retry_fetches_again(write, server, point_at, tmp_path):
    (write("war_and_peace", tmp_path / "site") / "warpeace_input.txt").write_text("Please log in")
    point_at(text.WAR_AND_PEACE, server.server_port)
    with pytest.raises(DataError, match="it has 3 words"):
        text.WAR_AND_PEACE(None)
    write("war_and_peace", tmp_path / "site")
    assert "W" in text.WAR_AND_PEACE(None).vocabularies["tokens"]


def test_a_wrong_file_in_the_manual_folder_is_named(write):
    write("cifar10", source.manual_dir())
    with pytest.raises(DataError, match=r"(?s)manual.cifar-10-binary.tar.gz.*checksum"):
        images.CIFAR10(None)


@pytest.mark.parametrize("fault", ["refused", "did not answer", "404"])
def test_without_a_network_the_error_says_what_to_put_where(fault, server, point_at, monkeypatch):
    monkeypatch.setattr(tfds, "PATIENCE_SECONDS", 0.2 if fault == "did not answer" else 30)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if fault == "did not answer":
            silent.listen()
        point_at(text.PTB, server.server_port if fault == "404" else silent.getsockname()[1])
        with pytest.raises(DataError, match=f"(?s){fault}.*--data-dir DIR.*DIR.ptb.*ptb.test.txt"):
            text.PTB(None)


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.delattr(model_zoo.data, "tfds")
    monkeypatch.setitem(sys.modules, "model_zoo.data.tfds", None)
    with pytest.raises(DataError, match=r"keras-demon\[zoo"):
        images.MNIST(None)


@pytest.mark.parametrize(("backend", "hidden"), [("jax", [([], "GPU")]), ("tensorflow", [])])
def test_another_backend_keeps_the_gpus(backend, hidden, write, monkeypatch):
    calls = []
    monkeypatch.setattr("keras.config.backend", lambda: backend)
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *x: calls.append(x))
    write("ptb", tfds.manual_dir())
    assert set(tfds.read(text.PTB)) == {"train", "validation", "test"}
    assert calls == hidden
