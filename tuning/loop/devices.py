"""`train --devices`: which devices a run uses, and what it records of the machine."""

import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuning.errors import UsageError

MAX_DEVICES = 64


@dataclass(frozen=True)
class Devices:
    """`steps(build)` gives the `make_steps` argument of a `Loop`; None stands for one device."""

    count: int = 1
    description: str = field(default_factory=lambda: default_device())
    steps: Callable[[Callable[[], Any]], Callable[..., Any]] | None = None


class Wanted(NamedTuple):
    """`number=None` is all. With `splits_cpu`, logical devices stand in for GPUs."""

    number: int | None = 1
    splits_cpu: bool = False


def parse(text: str) -> Wanted:
    number = text.lower().removeprefix("cpu:")
    if text.lower() == "all":
        return Wanted(None)
    if not number.isdecimal() or not 1 <= int(number) <= MAX_DEVICES:
        raise UsageError(
            f"--devices takes a number of GPUs from 1 to {MAX_DEVICES}, all, or cpu:N to split the "
            f"CPU; got {text!r}."
        )
    return Wanted(int(number), number != text.lower())


def default_device() -> str:
    return next((f"a GPU ({name})" for name in environment()["accelerators"]), "the CPU")


def writes_results(wanted: Wanted) -> bool:
    """False on all but one process of a cluster."""
    config = _cluster(wanted)
    if config is None:
        return True
    first = "chief" if "chief" in config["cluster"] else "worker"
    return bool(config["task"]["type"] == first and config["task"]["index"] == 0)


def open_devices(wanted: Wanted) -> Devices:
    """Call this before the backend has computed anything."""
    if wanted == Wanted():
        return Devices()
    import keras

    if keras.backend.backend() == "tensorflow":
        return _tensorflow(wanted)
    if keras.backend.backend() == "jax" and _cluster(wanted) is None:
        return _jax(wanted)
    raise UsageError(
        f"This use of --devices is not supported on the {keras.backend.backend()} backend. "
        "Several devices need TensorFlow or JAX, and a cluster in TF_CONFIG needs TensorFlow."
    )


def _cluster(wanted: Wanted) -> dict[str, Any] | None:
    if wanted == Wanted() or not os.environ.get("TF_CONFIG"):
        return None
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"TF_CONFIG does not name a task of a cluster: {error!r}.") from None
    if "ps" in config["cluster"]:
        raise UsageError("TF_CONFIG has parameter servers: ParameterServerStrategy is unsupported.")
    if wanted.number is not None:
        raise UsageError("With a cluster in TF_CONFIG, use --devices all.")
    return config


def _tensorflow(wanted: Wanted) -> Devices:
    import tensorflow as tf

    from keras_demon.distribute import MultiWorkerMirroredStrategy
    from tuning.loop.mirrored import MirroredSteps

    if _cluster(wanted):
        strategy, kind = MultiWorkerMirroredStrategy(), "replicas in the TF_CONFIG cluster"
    else:
        gpus = [] if wanted.splits_cpu else tf.config.list_physical_devices("GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        if wanted.splits_cpu and not tf.config.get_logical_device_configuration(cpu):
            parts = [tf.config.LogicalDeviceConfiguration() for _ in range(wanted.number or 1)]
            tf.config.set_logical_device_configuration(cpu, parts)
            tf.config.set_visible_devices([], "GPU")
        chosen = _first(
            wanted, tf.config.list_logical_devices("CPU" if wanted.splits_cpu else "GPU")
        )
        if len(chosen) < 2:
            return Devices()
        # Collectives gain nothing on one CPU, and fix their group's size for the whole process.
        reduction = None if gpus else tf.distribute.ReductionToOneDevice()
        strategy = tf.distribute.MirroredStrategy(chosen, reduction)
        kind = "GPUs" if gpus else "logical CPU devices"
    count = strategy.num_replicas_in_sync
    return Devices(
        count, f"{count} {kind}", lambda build: functools.partial(MirroredSteps, strategy, build)
    )


def _jax(wanted: Wanted) -> Devices:
    import jax

    from tuning.loop import on_jax

    if wanted.splits_cpu and jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", wanted.number)
        jax.config.update("jax_platforms", "cpu")
    chosen = _first(
        wanted, [x for x in jax.devices() if (x.platform == "cpu") == wanted.splits_cpu]
    )
    if len(chosen) < 2:
        return Devices()
    description = f"{len(chosen)} {'logical CPU devices' if wanted.splits_cpu else 'GPUs'}"
    return Devices(
        len(chosen), description, lambda build: functools.partial(on_jax.Steps, devices=chosen)
    )


def _first(wanted: Wanted, found: list[Any]) -> list[Any]:
    if wanted.number and wanted.number > len(found):
        kind = "logical CPU devices" if wanted.splits_cpu else "GPUs"
        raise UsageError(
            f"--devices asks for {wanted.number} {kind}, and Keras's backend finds {len(found)}. "
            "Install keras-demon[gpu] to use GPUs, or try the code path with --devices cpu:2."
        )
    return found[: wanted.number]


@functools.cache
def environment() -> dict[str, Any]:
    """The versions and hardware that a result records."""
    import keras

    backend = keras.backend.backend()
    return {
        "keras-demon": importlib.metadata.version("keras-demon"),
        "python": platform.python_version(),
        "keras": keras.__version__,
        "backend": backend,
        backend: str(importlib.import_module(backend).__version__),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "accelerators": _accelerators(backend),
    }


def _accelerators(backend: str) -> list[str]:
    module = importlib.import_module(backend)
    if backend == "tensorflow":
        gpus = module.config.list_physical_devices("GPU")
        details = map(module.config.experimental.get_device_details, gpus)
        return [each.get("device_name", "GPU") for each in details]
    if backend == "jax":
        return [device.device_kind for device in module.devices() if device.platform != "cpu"]
    return [module.cuda.get_device_name(index) for index in range(module.cuda.device_count())]
