"""An optimizer's arguments: as Keras saves them, and as texts that tell one run from another."""

import inspect
from typing import Any

import keras

from keras_demon.hooks import keras_hooks
from keras_demon.hyperparameters.declarations import describe, form_of
from keras_demon.update.clipping import CLIPPING

_SHARED_OPTIONS = (
    "scale_weight_decay",
    "use_ema",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def names(cls: type, base: type) -> set[str]:
    """Those that the constructors from `cls` up to `base` take."""
    signatures = (
        inspect.signature(vars(c)["__init__"])
        for c in cls.mro()
        if issubclass(c, base) and "__init__" in vars(c)
    )
    parameters = (p for signature in signatures for p in signature.parameters.values())
    return {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - {"self"}


def options(optimizer: Any) -> dict[str, Any]:
    """The arguments that are fixed in a compiled program."""
    return {name: getattr(optimizer, name) for name in (*optimizer.options, *_SHARED_OPTIONS)}


def signature(optimizer: Any) -> tuple[Any, ...]:
    forms = sorted((name, form_of(setting.source)) for name, setting in optimizer.settings.items())
    fixed = (options(optimizer), optimizer.slots(), keras_hooks.decay_exclusions(optimizer))
    return type(optimizer), optimizer.jit_compile, repr(fixed), *forms


def identity(optimizer: Any, as_constructed: bool) -> dict[str, str]:
    """What tells this run's saved state from another run's."""
    texts = dict(optimizer.settings.constructed)
    if not as_constructed:
        texts = {"total_steps": repr(optimizer.clock.given_horizon)}
        texts |= {name: describe(s.current_source()) for name, s in optimizer.settings.items()}
    own = {name: repr(getattr(optimizer, name)) for name in optimizer.options}
    return texts | own | {"class": type(optimizer).__name__}


def continue_run(optimizer: Any, identity: dict[str, str]) -> None:
    """From now on, count as the run that was constructed with `identity`."""
    constructed = optimizer.settings.constructed
    constructed |= {name: text for name, text in identity.items() if name in constructed}


def serialize(optimizer: Any) -> dict[str, Any]:
    config = {"name": optimizer.name, "total_steps": optimizer.clock.given_horizon}
    config |= {"jit_compile": optimizer.jit_compile, **options(optimizer)}
    config |= dict.fromkeys(("weight_decay", *CLIPPING))
    for name, setting in optimizer.settings.items():
        config[name] = keras.saving.serialize_keras_object(setting.current_source())
    patterns, keys = keras_hooks.decay_exclusions(optimizer)
    if patterns:
        config["undecayed_names"] = patterns
    if keys and optimizer.built:
        weights = optimizer.state.weights
        config["undecayed_mask"] = [not keras_hooks.decays(optimizer, w) for w in weights]
    return config
