"""What the executor is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tuning.results import Run

if TYPE_CHECKING:
    from tuning.engine.evidence import Evidence
    from tuning.engine.fit import Fit
    from tuning.engine.history import History


@dataclass(frozen=True)
class Trial:
    """One configuration, with one seed.

    `sources` says where each setting came from. `later` are the settings of runs to come with this
    seed, which may share a prefix with it.
    """

    settings: dict[str, Any]
    seed: int
    fold: int | None = None
    sources: dict[str, str] = field(default_factory=dict)
    later: Sequence[dict[str, Any]] = ()


class Stored(NamedTuple):
    key: str
    run: Run


@dataclass(kw_only=True)
class Outcome:
    """What a task makes of a trial. With no score that is finite, it diverged.

    Attributes:
        evidence: What the task adds to that of its first `Fit`.
        save_weights: Writes the model that the scores are of, if it is to be kept.
        details: Other fields of the `Run`.
    """

    validation: float | None
    test: float | None = None
    evidence: "Evidence | None" = None
    save_weights: Callable[[Path], None] | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Task(Protocol):
    """A zoo problem, or a user's model."""

    metric: str
    maximize: bool

    def settings(self, trial: Trial) -> dict[str, Any]:
        """The trial's, with any that it has declared while running."""

    def key(self, trial: Trial, evidence: "Evidence | None") -> str:
        """A name for all that is known to decide the run, before or at its first `Fit`."""

    def perform(self, trial: Trial, train: "Callable[[Fit], History]") -> Outcome | None:
        """Build the model, have it trained, and score it. None if other runs stand for it."""
