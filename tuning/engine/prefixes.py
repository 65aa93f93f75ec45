"""Train shared beginnings once.

Runs with the same rule, rate, momentum and seed are identical until one of their decays starts,
whatever their budgets. The first to get there leaves a snapshot for the others.
"""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tuning import storage
from tuning.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from tuning.loop import Snapshot

MAX_BYTES = 2 << 30
MAX_GROUP = 64  # Each run is compared with each of its group.
_DECAY_KEYS = ("epochs", "schedule", "momentum_schedule", "delay", "final_momentum")


def groups(configurations: Sequence[Settings]) -> list[list[Settings]]:
    """The configurations, put together where they differ only in how they decay."""
    families: dict[str, list[Settings]] = {}
    for settings in configurations:
        rest = {key: value for key, value in settings.items() if key not in _DECAY_KEYS}
        if rest["optimizer"] == "demon-sgd" and "momentum" in rest:
            rest["optimizer"] = "sgdm"
        families.setdefault(storage.digest(rest), []).append(settings)
    return [
        family[start : start + MAX_GROUP]
        for family in families.values()
        for start in range(0, len(family), MAX_GROUP)
    ]


class Beginnings:
    """The snapshots that wait for their runs, for one problem and batch size."""

    def __init__(self, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._waiting: dict[tuple[str, int], Snapshot] = {}

    def shared_steps(self, one: Settings, other: Settings) -> int:
        """For how many steps two runs of one group are the same."""
        import numpy as np

        shared = min(self._predictable_steps(one), self._predictable_steps(other))
        mine, theirs = self.preview(one), self.preview(other)
        if mine.keys() != theirs.keys():
            return 0
        for name in mine:
            shared = np.nonzero(mine[name][:shared] != theirs[name][:shared])[0].min(initial=shared)
        return int(shared)

    def steps_to_train(self, group: Sequence[Settings]) -> int:
        """What a whole group costs with one seed."""
        return sum(
            settings["epochs"] * self._steps_per_epoch
            - max((self.shared_steps(settings, earlier) for earlier in group[:index]), default=0)
            for index, settings in enumerate(group)
        )

    def preview(self, settings: Settings) -> "dict[str, np.ndarray]":
        return _preview(json.dumps(settings), settings["epochs"] * self._steps_per_epoch)

    def take(self, settings: Settings, seed: int, later: Sequence[Settings]) -> "Snapshot | None":
        """The furthest snapshot for a run. Only those for its `later` group mates are kept."""
        snapshot = self._waiting.get((storage.digest(settings), seed))
        wanted = {(storage.digest(each), seed) for each in later}
        self._waiting = {key: each for key, each in self._waiting.items() if key in wanted}
        return snapshot

    def forks(
        self, settings: Settings, seed: int, later: Sequence[Settings]
    ) -> dict[int, list[Settings]]:
        """The steps at which this run can leave later ones a better start than they have."""
        forks: dict[int, list[Settings]] = {}
        for other in later:
            waiting = self._waiting.get((storage.digest(other), seed))
            step = self.shared_steps(settings, other)
            if step > (waiting.history.step if waiting else 0):
                forks.setdefault(step, []).append(other)
        return forks

    def leave(self, snapshot: "Snapshot", seed: int, heirs: Sequence[Settings]) -> None:
        held = {id(each): each.bytes for each in self._waiting.values()}
        if sum(held.values()) + snapshot.bytes <= MAX_BYTES:
            self._waiting.update({(storage.digest(heir), seed): snapshot for heir in heirs})

    def _predictable_steps(self, settings: Settings) -> int:
        from tuning.settings import optimizers

        plateau = optimizers.plateau(settings)
        # The first epoch sets the best score, and only then can patience run out.
        epochs = (
            settings["epochs"] if plateau is None else min(settings["epochs"], plateau.patience + 1)
        )
        return int(epochs * self._steps_per_epoch)


@functools.lru_cache(maxsize=MAX_GROUP)
def _preview(settings: str, total_steps: int) -> "dict[str, np.ndarray]":
    from tuning.settings import optimizers

    return dict(optimizers.make(json.loads(settings), total_steps).preview(total_steps))
