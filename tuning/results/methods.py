"""A method is an optimizer and its kinds of schedule: what a table gives one row to.

This is the one place that groups runs into methods.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuning.results import Configuration, Results, Run, show

_TITLES = {
    "demon-sgd": "Demon SGDM",
    "demon-adam": "Demon Adam",
    "demon-soap": "Demon SOAP",
    "demon-muon": "Demon Muon",
    "adamw-cosine": "AdamW + cosine",
    "soap": "SOAP",
    "muon": "Muon",
    "sgd": "SGD",
    "sgdm": "SGDM",
    "sgdw": "SGDW",
    "adam": "Adam",
    "amsgrad": "AMSGrad",
    "adamw": "AdamW",
    "qhm": "QHM",
    "qhadam": "QHAdam",
    "aggmo": "AggMo",
    "padam": "Padam",
    "yellowfin": "YellowFin",
    "adagrad": "AdaGrad",
    "rmsprop": "RMSProp",
    "radam": "RAdam",
    "lazy-adam": "Lazy Adam",
    "schedule-free-adamw": "Schedule-Free AdamW",
}


class Method(NamedTuple):
    optimizer: str
    schedule: str = ""
    momentum_schedule: str = ""
    delay: float = 0.0
    detail: str = ""  # Any other settings that tell it from the next.

    @classmethod
    def of(cls, run: Run) -> "Method":
        if run.method:
            return cls(run.method)
        if run.is_of_a_problem or not run.optimizer:
            return cls.of_settings(run.settings)
        config, name = run.optimizer["config"], run.optimizer["class_name"]
        if str(run.optimizer.get("module")).startswith("keras."):
            name = f"Keras {name}"
        name = re.sub("^Demon(?=[A-Z])", "demon-", name)
        rate, momentum = config.get("learning_rate"), config.get("momentum", config.get("beta_1"))
        schedules = (" ".join(_schedule_names(each)) for each in (rate, momentum))
        name = name.lower() if name.startswith("demon-") else name
        return cls(name, next(schedules), next(schedules), config.get("delay") or 0.0)

    @classmethod
    def of_settings(cls, settings: dict[str, Any]) -> "Method":
        """A run with no optimizer on record may mean anything by these keys."""
        names, delay = [], settings.get("delay", 0.0)
        for key in ("schedule", "momentum_schedule"):
            table = settings.get(key, "")
            table = table if isinstance(table, dict) else {"name": table}
            names.append("" if table["name"] == "constant" else str(table["name"]))
            delay = table.get("delay", delay)
        delay = delay if isinstance(delay, int | float) else 0.0
        return cls(str(settings.get("optimizer", "model")), names[0], names[1], delay)

    @property
    def title(self) -> str:
        parts = [_TITLES.get(self.optimizer, self.optimizer), self.schedule]
        if self.momentum_schedule:
            parts.append(f"{self.momentum_schedule.removesuffix('-momentum')} momentum")
        delay = f"delay {self.delay:g}" if self.delay else ""
        return ", ".join(filter(None, [" + ".join(filter(None, parts)), delay, self.detail]))


def _schedule_names(description: Any) -> Iterator[str]:
    if isinstance(description, dict) and "class_name" in description:
        words = re.sub("(?<=[a-z])(?=[A-Z])", "-", description["class_name"].removesuffix("Decay"))
        yield words.lower()
        for part in description.get("config", {}).values():
            yield from _schedule_names(part)


@dataclass(frozen=True)
class Entry:
    """A method's configurations, best first by validation."""

    method: Method
    configurations: list[Configuration]

    @property
    def best(self) -> Configuration:
        return self.configurations[0]


def describe(run: Run, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={show(run.settings.get(key))}" for key in keys)


def contests(results: Results) -> dict[str, list[Entry]]:
    """By title, the methods that ran on one problem, with the same data and the same budget."""
    mixed = len({run.holdout for run in results.runs}) > 1
    grouped: dict[str, dict[Method, list[Configuration]]] = {}
    for configuration in results.configurations():
        first, title = configuration.runs[0], results.name
        if first.is_of_a_problem:
            title = "{problem}, {epochs} epochs".format(**{"epochs": "?"} | first.settings)
        title += f", {first.limit} examples" * (first.limit is not None)
        title += ", with a holdout" * (mixed and first.holdout)
        method = Method.of(first)._replace(detail=describe(first, results.apart))
        grouped.setdefault(title, {}).setdefault(method, []).append(configuration)
    return {title: [Entry(*x) for x in grouped[title].items()] for title in sorted(grouped)}
