"""Train shared prefixes once.

Runs that start alike stay so until their hyperparameters part, whatever their budgets. The first
to get to such a step leaves a snapshot for the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from tuning.engine.snapshots import Snapshot

MAX_BYTES = 2 << 30
MAX_SNAPSHOTS = 64

Later: TypeAlias = "Sequence[Course] | None"


@dataclass(frozen=True, eq=False)
class Course:
    """Runs of one `family` differ only in `values`: each hyperparameter's, for as many steps as
    can be foreseen."""

    family: str
    values: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.values["learning_rate"])

    def shared_steps(self, other: "Course") -> int:
        if self.family != other.family or self.values.keys() != other.values.keys():
            return 0
        shared = min(len(self), len(other))
        for name, mine in self.values.items():
            differ = np.nonzero(mine[:shared] != other.values[name][:shared])[0]
            shared = int(differ.min(initial=shared))
        return shared

    def likely_forks(self) -> set[int]:
        """With no knowledge of later runs: where its decay starts, and the quarters before."""
        held = {name: np.broadcast_to(x[0], x.shape) for name, x in self.values.items()}
        steady = self.shared_steps(Course(self.family, held))
        if not 1 < steady < len(self):
            return set()
        return {steady, *(step for i in (1, 2, 3) if (step := i * len(self) // 4) < steady)}


class Prefixes:
    """The snapshots that wait for their runs."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Course, Snapshot]] = []

    def furthest(self, course: Course) -> "Snapshot | None":
        usable = (x for own, x in self._waiting if own.shared_steps(course) >= x.progress.step)
        return max(usable, key=lambda snapshot: snapshot.progress.step, default=None)

    def forks(self, course: Course, later: Later) -> set[int]:
        """The steps at which this run can leave later ones a better start than they have."""
        if later is None:
            return course.likely_forks()
        wanted = [self.furthest(other) for other in later]
        self._waiting = [each for each in self._waiting if any(each[1] is x for x in wanted)]
        steps = zip(map(course.shared_steps, later), wanted, strict=True)
        return {step for step, have in steps if step > (have.progress.step if have else 0)}

    def leave(self, course: Course, snapshot: "Snapshot") -> None:
        self._waiting.append((course, snapshot))
        while len(self._waiting) > MAX_SNAPSHOTS or self._bytes > MAX_BYTES:
            del self._waiting[0]

    @property
    def _bytes(self) -> int:
        return sum(snapshot.bytes for _, snapshot in self._waiting)


def steps_saved(courses: Sequence[Course]) -> int:
    """By training these runs one after another."""
    return sum(
        max(map(course.shared_steps, courses[:place]), default=0)
        for place, course in enumerate(courses)
    )
