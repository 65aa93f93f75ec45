"""A run's settings as Python that runs as it stands."""

import keyword
import math
from typing import Any

from tuning.results import Run

# Left out of the code: arguments at the default that every optimizer with them has.
_USUAL = {
    "jit_compile": "auto",
    "scale_weight_decay": True,
    "use_ema": False,
    "ema_momentum": 0.99,
    "amsgrad": False,
    "bias_correction": True,
    "matrices": [],
    "max_precondition_dim": 1024,
}


class _NoCode(Exception):
    """A user's class or function, which only their own script can make."""


def line(run: Run) -> str:
    """It leaves `optimizer` where that is known, and `hyperparameters` for a user's own model."""
    imports: set[str] = set()
    lines = (
        [] if run.is_of_a_problem or run.method else [f"hyperparameters = {_literal(run.settings)}"]
    )
    try:
        lines += [f"optimizer = {_expression(run.optimizer, imports)}"] if run.optimizer else []
        if run.is_of_a_problem:
            fit = {name: run.settings.get(name) for name in ("epochs", "batch_size")}
            lines.append(
                f"fit_arguments = dict({_arguments(fit, imports)}{_plateau(run, imports)})"
            )
    except _NoCode:
        imports.clear()
        lines = [f"hyperparameters = {_literal(run.settings)}"]
        lines.append("# The optimizer holds code of your own, which makes it from these.")
    return "\n".join([f"import {', '.join(sorted(imports))}"] * bool(imports) + lines)


def _plateau(run: Run, imports: set[str]) -> str:
    options = dict(run.settings.get("schedule", {}) if run.sources else {})
    if options.pop("name", None) != "plateau":
        return ""
    imports.add("keras_demon")
    return f", callbacks=[keras_demon.DecayOnPlateau({_arguments(options, imports)})]"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_literal(each)}' for key, each in value.items())}}}"
    return (
        f"float('{value}')"
        if isinstance(value, float) and not math.isfinite(value)
        else repr(value)
    )


def _name(text: Any) -> str:
    """Whatever a folder says, it stays a name."""
    if not (isinstance(text, str) and text.isidentifier()) or keyword.iskeyword(text):
        raise _NoCode
    return text


def _arguments(config: dict[str, Any], imports: set[str]) -> str:
    arguments = [
        f"{_name(key)}={_expression(each, imports)}"
        for key, each in config.items()
        if key != "name" and each is not None and each != _USUAL.get(key)
    ]
    arguments.sort(key=lambda text: (not text.startswith("learning_rate="), "total_steps=" in text))
    return ", ".join(arguments)


def _expression(value: Any, imports: set[str]) -> str:
    """Undoes `keras.saving.serialize_keras_object`, into text."""
    if isinstance(value, list):
        return f"[{', '.join(_expression(each, imports) for each in value)}]"
    if isinstance(value, float):  # Keras keeps a rate of 0.01 as 0.009999999776482582.
        return repr(float(f"{value:.7g}")) if math.isfinite(value) else _literal(value)
    if not isinstance(value, dict) or "class_name" not in value:
        return _literal(value)
    if value["class_name"] == "__tuple__":
        return _expression(value["config"]["value"], imports)
    module = str(value.get("module"))
    package = module.partition(".")[0]
    if package not in ("keras", "keras_demon") or value["class_name"] == "ScaledRate":
        raise _NoCode
    imports.add(package)
    home = "keras.optimizers" if package == "keras" else package
    home += ".schedules" * ("schedules" in module)
    name = _name(value["class_name"])
    if package == "keras_demon" and any(key.startswith("undecayed") for key in value["config"]):
        return f"{home}.{name}.from_config({_literal(value['config'])})"
    return f"{home}.{name}({_arguments(value['config'], imports)})"
