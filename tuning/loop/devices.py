"""`train --devices`: which devices a run uses, and what it records of the machine."""

import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tuning.errors import UsageError

MAX_DEVICES = 64


@dataclass(frozen=True)
class Devices:
    """`steps(build)` gives the `make_steps` argument of a `Loop`; None stands for one device."""

    count: int = 1
    description: str = "one device"
    steps: Callable[[Callable[[], Any]], Callable[..., Any]] | None = None


def parse(text: str | None) -> int | None:
    """The number asked for; None for all."""
    if text is not None and text.lower() == "all":
        return None
    if not (text or "1").isdecimal() or not 1 <= int(text or 1) <= MAX_DEVICES:
        raise UsageError(f"--devices takes a number from 1 to {MAX_DEVICES}, or all; got {text!r}.")
    return int(text or 1)


def writes_results(wanted: int | None) -> bool:
    """False on all but one process of a cluster."""
    config = _cluster(wanted)
    if config is None:
        return True
    first = "chief" if "chief" in config["cluster"] else "worker"
    return bool(config["task"]["type"] == first and config["task"]["index"] == 0)


def open_devices(wanted: int | None) -> Devices:
    """Call this before the backend has computed anything."""
    if wanted == 1:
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


def _cluster(wanted: int | None) -> dict[str, Any] | None:
    if wanted == 1 or not os.environ.get("TF_CONFIG"):
        return None
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"TF_CONFIG does not name a task of a cluster: {error!r}.") from None
    if "ps" in config["cluster"]:
        raise UsageError("TF_CONFIG has parameter servers: ParameterServerStrategy is unsupported.")
    if wanted is not None:
        raise UsageError("With a cluster in TF_CONFIG, use --devices all.")
    return config


def _tensorflow(wanted: int | None) -> Devices:
    import tensorflow as tf

    from keras_demon.distribute import MultiWorkerMirroredStrategy
    from tuning.loop.mirrored import MirroredSteps

    if _cluster(wanted):
        strategy, kind = MultiWorkerMirroredStrategy(), "replicas in the TF_CONFIG cluster"
    else:
        gpus, cpu = (
            tf.config.list_physical_devices("GPU"),
            tf.config.list_physical_devices("CPU")[0],
        )
        if wanted and not gpus and not tf.config.get_logical_device_configuration(cpu):
            parts = [tf.config.LogicalDeviceConfiguration() for _ in range(wanted)]
            tf.config.set_logical_device_configuration(cpu, parts)
        chosen = _first(wanted, tf.config.list_logical_devices("GPU" if gpus else "CPU"))
        if len(chosen) == 1:
            return Devices()
        # Collectives gain nothing on one CPU, and fix their group's size for the whole process.
        reduction = None if gpus else tf.distribute.ReductionToOneDevice()
        strategy = tf.distribute.MirroredStrategy(chosen, reduction)
        kind = "GPUs" if gpus else "logical CPU devices"
    count = strategy.num_replicas_in_sync
    return Devices(
        count, f"{count} {kind}", lambda build: functools.partial(MirroredSteps, strategy, build)
    )


def _jax(wanted: int | None) -> Devices:
    import jax

    from tuning.loop import on_jax

    if wanted and jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", wanted)
    chosen = _first(wanted, jax.devices())
    description = f"{len(chosen)} {chosen[0].platform} devices"
    return Devices(
        len(chosen), description, lambda build: functools.partial(on_jax.Steps, devices=chosen)
    )


def _first(wanted: int | None, found: list[Any]) -> list[Any]:
    if wanted and wanted > len(found):
        raise UsageError(f"--devices asks for {wanted}, and this machine has {len(found)}.")
    return found[:wanted]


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
