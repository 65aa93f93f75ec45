"""A trained model's state, for a model that `build` makes again, and a check that it is the same.

Layers save themselves, as in Keras, so a vocabulary or adapted statistics come along. The check is
the model's output for made-up inputs: no user's example is stored.
"""

import ast
import collections
import contextlib
import functools
import inspect
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_demon.hooks import keras_hooks
from tuning import results
from tuning.engine import snapshots
from tuning.engine.snapshots import Arrays, to_array, with_prefix
from tuning.errors import UsageError
from tuning.loop import keras_internals, randomness
from tuning.loop.devices import environment
from tuning.loop.digests import as_array

_REMEDY = "Run the search again: it trains what is missing, and reuses what it can."
_OUTPUTS_KEPT = 1000


def save(model: keras.Model, sample: Any, path: Path) -> None:
    """`sample` is a batch of inputs, or None. Only its shapes and types are used."""
    arrays: Arrays = {}
    attributes = {}
    for name, layer in _named_layers(model):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        arrays |= with_prefix(f"variable/{name}/", {k: to_array(v) for k, v in store.items()})
        arrays |= with_prefix(f"asset/{name}/", _assets(layer))
        attributes[name], tensors = _attributes(layer)
        arrays |= with_prefix(f"attribute/{name}/", tensors)
    inputs = None if sample is None else _describe_inputs(sample)
    if (outputs := _outputs(model, inputs)) is not None:
        arrays["outputs"] = outputs
    build = keras.saving.serialize_keras_object(model.get_build_config())
    about = {"attributes": attributes, "inputs": repr(inputs), "build": build, "where": _where()}
    snapshots.write_arrays(path, arrays, about)


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as file:
            return file.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def restore(model: keras.Model, path: Path, check: bool = False) -> None:
    if not path.exists():
        raise UsageError(f"{path} is gone. {_REMEDY}")
    arrays, about = snapshots.read_arrays(path, _REMEDY)
    other = (
        f"`build` makes another model than the one whose weights are in {path}, or the trial "
        "changed it in a way that cannot be stored"
    )
    try:
        if about["format"] == 1:
            _restore_by_position(model, arrays, path)
            return
        inputs = ast.literal_eval(about["inputs"])
        if not _is_built(model):  # A vocabulary may decide the later layers' shapes.
            _restore_layers(model, arrays, about["attributes"], built=False)
            _build(model, about["build"], inputs)
        _restore_layers(model, arrays, about["attributes"], built=True)
    except (ValueError, KeyError, RuntimeError) as error:
        raise UsageError(f"{other}. {_REMEDY}\n{error}") from error
    if check and "outputs" in arrays:
        first, second = _outputs(model, inputs), _outputs(model, inputs, times=2)
        # One that draws random numbers does not even agree with itself.
        if not _agree(first, arrays["outputs"]) and _agree(first, second):
            if about["where"] == _where():
                raise UsageError(f"{other}: its outputs differ. {_REMEDY}")
            warnings.warn(f"{other}; or its outputs differ only on this machine.", stacklevel=2)


def _where() -> list[Any]:
    return [environment()[name] for name in ("backend", "keras", "accelerators")]


def _restore_by_position(model: keras.Model, arrays: Arrays, path: Path) -> None:
    if not _is_built(model):
        _build(model, results.read_document(path.with_suffix(".json"))["build"], None)
    model.set_weights([arrays[f"arr_{place}"] for place in range(len(arrays))])
    for layer in keras_hooks.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in keras_hooks.all_layers(model))


def _build(model: keras.Model, config: Any, inputs: Any) -> None:
    if inputs is not None:
        # One that refuses made-up inputs may still be built from their shapes.
        with randomness.undisturbed(), contextlib.suppress(Exception):
            model(_make_up(inputs))
    if config and not model.built:
        # Shapes alone: a folder may not name an object for Keras to import.
        model.build_from_config(_shapes(config))


def _shapes(config: Any) -> Any:
    if isinstance(config, dict) and config.get("class_name") == "__tuple__":
        return tuple(map(_shapes, config["config"]["value"]))
    if isinstance(config, dict):
        return {name: _shapes(each) for name, each in config.items()}
    return list(map(_shapes, config)) if isinstance(config, list) else config


def _named_layers(model: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    """By class and place: automatic names such as dense_1 differ between processes."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in keras_hooks.all_layers(model):
        counts[type(layer).__name__] += 1
        yield f"{type(layer).__name__}-{counts[type(layer).__name__]}", layer


def _restore_layers(
    model: keras.Model, arrays: Arrays, attributes: dict[str, dict[str, str]], built: bool
) -> None:
    grouped: dict[tuple[str, ...], Arrays] = collections.defaultdict(dict)
    for key, array in arrays.items():
        *owner, name = key.split("/", 2)
        grouped[tuple(owner)][name] = array
    for name, layer in _named_layers(model):
        if built or _is_keras_own(type(layer)):
            _set_attributes(layer, attributes.get(name, {}), grouped["attribute", name])
        if built:
            layer.load_own_variables(grouped.pop(("variable", name), {}))
        if assets := grouped["asset", name]:
            with tempfile.TemporaryDirectory() as folder:
                for file, content in assets.items():
                    Path(folder, Path(file).name).write_bytes(content.tobytes())
                layer.load_assets(folder)
    if built and (left := [owner[1] for owner in grouped if owner[:1] == ("variable",)]):
        raise ValueError(f"The model has no layer {left[0]}.")


def _assets(layer: keras.Layer) -> Arrays:
    if not hasattr(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = filter(Path.is_file, Path(folder).iterdir())
        return {file.name: np.frombuffer(file.read_bytes(), "uint8") for file in files}


def _is_keras_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("keras", "keras_hub")


@functools.cache
def _constructor_arguments(kind: type) -> frozenset[str]:
    return frozenset(inspect.signature(vars(kind).get("__init__", object.__init__)).parameters)


def _is_state(layer: keras.Layer, name: str) -> bool:
    """Any attribute of a user's layer, and a stock layer's arguments: `adapt` sets some."""
    if name.startswith(("_", "lora_")) or name in keras_internals.own_attributes():
        return False
    kind: type = type(layer)
    return not _is_keras_own(kind) or name in _constructor_arguments(kind)


def _plain(value: Any) -> Any:
    """A Python literal; raises TypeError for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if type(value) in (bool, int, str) or (type(value) is float and np.isfinite(value)):
        return value
    raise TypeError(type(value))


def _attributes(layer: keras.Layer) -> tuple[dict[str, str], Arrays]:
    literals, tensors = {}, {}
    for name, value in vars(layer).items():
        if _is_state(layer, name) and not isinstance(value, keras.Variable):
            try:
                if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
                    kind = "array" if isinstance(value, np.ndarray) else "tensor"
                    if (array := to_array(value)).dtype != object:
                        tensors[f"{kind}-{name}"] = array
                else:
                    literals[name] = repr(_plain(value))
            except (TypeError, NotImplementedError):  # No literal, or a tensor left by a trace.
                continue
    return literals, tensors


def _set_attributes(layer: keras.Layer, literals: dict[str, str], tensors: Arrays) -> None:
    for name, text in literals.items():
        current = vars(layer).get(name)
        if _is_state(layer, name) and not callable(current) and repr(current) != text:
            vars(layer)[name] = ast.literal_eval(text)
    for key, array in tensors.items():
        kind, _, name = key.partition("-")
        if _is_state(layer, name):
            vars(layer)[name] = array if kind == "array" else keras.ops.convert_to_tensor(array)


def _describe_inputs(sample: Any) -> Any:
    """A nest of "dtype shape" texts."""
    if isinstance(sample, dict):
        return {name: _describe_inputs(each) for name, each in sample.items()}
    if isinstance(sample, list | tuple):
        return list(map(_describe_inputs, sample))
    array = as_array(sample)
    kind = {"f": keras.config.floatx(), "b": "bool", "i": "int32", "u": array.dtype.name}
    return " ".join([kind.get(array.dtype.kind, "string"), *map(str, array.shape[1:])])


def _make_up(inputs: Any) -> Any:
    random = np.random.default_rng(0)

    def make(text: str) -> Any:
        dtype, *sizes = text.split()
        shape = (2, *map(int, sizes))
        if dtype == "string":
            return keras.ops.convert_to_tensor(np.full(shape, "the").tolist())
        values = random.normal(size=shape) if "float" in dtype else random.integers(2, size=shape)
        return keras.ops.convert_to_tensor(values.astype("float32"), dtype)

    return keras.tree.map_structure(make, inputs)


def _outputs(model: keras.Model, inputs: Any, times: int = 1) -> np.ndarray | None:
    """None if the model refuses made-up inputs, as one that needs real ids may."""
    if inputs is None:
        return None
    try:
        with randomness.undisturbed(), keras.StatelessScope():
            outputs = keras.tree.flatten([model(_make_up(inputs)) for _ in range(times)][-1])
        flat = [to_array(each).astype("float32").ravel()[:_OUTPUTS_KEPT] for each in outputs]
        return np.concatenate(flat)
    except Exception:
        return None


def _agree(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return one is other
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=1e-2 * scale, equal_nan=True))
