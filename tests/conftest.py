import gc
import itertools
import os
import re

import pytest

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
BACKEND = os.environ["KERAS_BACKEND"]
JAXS_OWN_CODE = {"conformance", "distribution", "loop"}  # The folders that test it.
# A GPU would multiply in TF32, whose rounding is far beyond the tests' tolerances.
os.environ.update(NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="highest")

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
    )

    # Strategies in one process clash over their collectives' keys, unless each has its own.
    bases = itertools.count(step=100000)
    tf.distribute.MirroredStrategy._collective_key_base = property(lambda _: next(bases))
elif BACKEND == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KERAS_DEMON_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def small_collections():
    """Libraries and cached traces are millions of objects, which each full collection walks."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="K/N runs every Nth test, from the Kth.")


def runs_here(item):
    if only := item.get_closest_marker("backend"):
        return BACKEND in only.args
    return BACKEND == "tensorflow" or item.get_closest_marker("every_backend") is not None


def is_slow_here(item):
    named = any(BACKEND in marker.args for marker in item.iter_markers("slow_on"))
    return named or item.get_closest_marker("slow") is not None


def is_left_to_ci(item):
    # JAX compiles the most, and the other two backends run the shared tests by default.
    is_shared = item.get_closest_marker("every_backend") and not item.get_closest_marker("backend")
    if BACKEND == "jax" and is_shared and item.path.parent.name not in JAXS_OWN_CODE:
        return True
    return any(BACKEND in (marker.args or [BACKEND]) for marker in item.iter_markers("long"))


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    """Keras fixes its backend at import, so each process runs that backend's tests alone."""
    for item in items:
        if is_slow_here(item):
            item.add_marker("slow")
        elif is_left_to_ci(item):
            item.add_marker("slow")
            item.add_marker("ci")
    wants_slow = bool({"slow", "ci"} & set(re.findall(r"\w+", config.option.markexpr)))
    wanted = [i for i in items if runs_here(i) and (wants_slow or not i.get_closest_marker("slow"))]
    part, parts = map(int, config.getoption("part").split("/"))
    chosen = set(wanted[part - 1 :: parts])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
