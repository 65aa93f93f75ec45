"""Writes arguments.json: each optimizer's own keys, with their defaults, from its constructor.

The command line checks keys against that file, as importing Keras takes seconds. After a change to
a constructor, run `python -m tuning.settings.arguments`.
"""

import inspect
import json
from typing import Any

import keras_demon
from keras_demon.registry import class_of
from tuning import settings


def of_optimizer(name: str) -> dict[str, Any]:
    kind, shared = class_of(name), keras_demon.Optimizer.argument_names()
    defaults: dict[str, Any] = {}
    for cls in reversed(kind.mro()[: kind.mro().index(keras_demon.Optimizer)]):
        for each in inspect.signature(vars(cls).get("__init__", lambda: None)).parameters.values():
            if each.name in kind.argument_names() - shared:
                defaults[settings.ALIASES.get(each.name, each.name)] = each.default
    momentum = getattr(kind, str(kind.momentum_name), None)
    if "momentum" in defaults and momentum is not None and not momentum.fixed_form:
        defaults["momentum_schedule"] = None
    return defaults | ({"preset": None} if kind.presets else {})


def text() -> str:
    lines = (f"{json.dumps(x)}: {json.dumps(of_optimizer(x))}" for x in keras_demon.names())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    settings.ARGUMENTS.write_text(text(), encoding="utf-8")
