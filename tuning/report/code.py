"""A run's optimizer as a line of Keras code."""

from typing import Any

from tuning.results import Run

# Left out of the line: the arguments that all optimizers share, at their defaults.
_USUAL = {
    "jit_compile": "auto",
    "scale_weight_decay": True,
    "use_ema": False,
    "ema_momentum": 0.99,
    "nesterov": False,
    "amsgrad": False,
}


def line(run: Run) -> str:
    """Where the optimizer is not on record, the hyperparameters to give the user's `build`."""
    if not run.optimizer:
        return f"hp.values = {run.settings!r}"
    text = f"model.compile({_expression(run.optimizer)}, loss=...)"
    schedule = run.settings.get("schedule")
    if isinstance(schedule, dict) and schedule["name"] == "plateau":
        options = ", ".join(f"{key}={value!r}" for key, value in schedule.items() if key != "name")
        text += f"  # with callbacks=[keras_demon.DecayOnPlateau({options})]"
    return text


def _expression(value: Any) -> str:
    """Undoes `keras.saving.serialize_keras_object`, into text."""
    if isinstance(value, list):
        return f"[{', '.join(map(_expression, value))}]"
    if not isinstance(value, dict):
        return repr(value)
    if value["class_name"] == "__tuple__":
        return _expression(value["config"]["value"])
    module = value["module"]
    if module.startswith("keras_demon"):
        module = "keras_demon.schedules" if "schedules" in module else "keras_demon"
    arguments = [
        f"{key}={_expression(each)}"
        for key, each in value["config"].items()
        if key != "name" and each is not None and each != _USUAL.get(key)
    ]
    arguments.sort(key=lambda text: (not text.startswith("learning_rate="), "total_steps=" in text))
    return f"{module}.{value['class_name']}({', '.join(arguments)})"
