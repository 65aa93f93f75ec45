"""Which settings may share a prefix, and what their runs are called."""

from tuning import storage
from tuning.settings import Settings

MAX_FAMILY = 64  # Each run is compared with each of its family.
_DECAY_KEYS = ("epochs", "schedule", "momentum_schedule", "delay", "final_momentum")


def family_of(settings: Settings) -> str:
    """Equal for settings that differ only in how they decay."""
    rest = {key: value for key, value in settings.items() if key not in _DECAY_KEYS}
    if rest["optimizer"] == "demon-sgd" and "momentum" in rest:
        rest["optimizer"] = "sgdm"
    return storage.digest(rest)


def run_key(settings: Settings, seed: int, inputs: str) -> str:
    return storage.digest([storage.digest(settings), seed, inputs])
