"""From a run's settings to its optimizer and callbacks."""

from typing import Any

import keras_demon
from tuning import results
from tuning.errors import UsageError
from tuning.settings import Settings

_NOT_ARGUMENTS = (
    "problem",
    "optimizer",
    "epochs",
    "batch_size",
    "l2",
    "schedule",
    "momentum_schedule",
)


def make(settings: Settings, total_steps: int) -> Any:
    """An unbuilt optimizer with its horizon set."""
    name = settings["optimizer"]
    try:
        plain = keras_demon.get(name)
        arguments = {key: value for key, value in settings.items() if key not in _NOT_ARGUMENTS}
        for key, argument in (("momentum", "{}"), ("final_momentum", "final_{}")):
            if key in arguments:
                arguments[argument.format(plain.momentum_name)] = arguments.pop(key)
        if "exclude_from_weight_decay" in arguments:
            arguments["exclude_from_weight_decay"] = [arguments["exclude_from_weight_decay"]]
        scheduled = {"schedule": "learning_rate", "momentum_schedule": str(plain.momentum_name)}
        for key, argument in scheduled.items():
            if key in settings and settings[key]["name"] != "plateau":
                start = arguments.get(argument, plain.get_config()[argument])
                arguments[argument] = _schedule(settings[key], start, settings["epochs"])
        return keras_demon.get(name, total_steps=total_steps, **arguments)
    except (ValueError, TypeError) as error:
        shown = ", ".join(f"{key}={results.show(value)}" for key, value in settings.items())
        raise UsageError(f"{error} (in {shown})") from error


def _schedule(table: dict[str, Any], start: float, epochs: int) -> Any:
    options = {key: value for key, value in table.items() if key != "name"}
    if options.get("stairs") == "epochs":
        options["stairs"] = epochs
    if "every_epochs" in options:
        options["every"] = options.pop("every_epochs") / epochs
    return keras_demon.schedules.get(table["name"], start, **options)


def plateau(settings: Settings, monitor: str = "validation", maximize: bool = False) -> Any:
    """The callback for decay on plateau, or None if the settings have none."""
    options = dict(settings.get("schedule", {}))
    if options.pop("name", None) != "plateau":
        return None
    try:
        return keras_demon.DecayOnPlateau(monitor, mode="max" if maximize else "min", **options)
    except ValueError as error:
        raise UsageError(f"plateau: {error}") from error
