"""A method is an optimizer and its kinds of schedule: what a table gives one row to."""

from typing import Any, NamedTuple

_TITLES = {
    "demon-sgd": "Demon SGDM",
    "demon-adam": "Demon Adam",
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
}


class Method(NamedTuple):
    optimizer: str
    schedule: str = ""
    momentum_schedule: str = ""
    delay: float = 0.0

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Method":
        """A user's own search may have none of these keys, or mean something else by them."""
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
        return " + ".join(filter(None, parts)) + (f", delay {self.delay:g}" if self.delay else "")
