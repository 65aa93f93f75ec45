"""The keras-tuner side of `tune`: a trial is one run of a grid."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from tuning.oracles.search import Search


@dataclass(frozen=True)
class Job:
    """A run to do. `key` names its file, and depends on its settings, seed and data.

    `variant` tells a user's problem from the one that the folder first saw.
    """

    configuration: str
    seed: int
    key: str
    variant: str


class PlanOracle(keras_tuner.Oracle):
    """Hands out jobs, a group at a time to each worker, so that it can share their prefixes.

    Args:
        plan: Gives the groups of jobs that are not done. It is asked again when all of those are.
    """

    def __init__(self, plan: Callable[[], list[list[Job]]]) -> None:
        super().__init__(keras_tuner.Objective("done", "max"))
        self._plan = plan
        self._groups: deque[list[Job]] = deque()
        self._in_hand: dict[str, deque[Job]] = {}
        self._asking = ""

    def create_trial(self, tuner_id: str) -> Trial:
        self._asking = tuner_id
        return super().create_trial(tuner_id)

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        own = self._in_hand.setdefault(self._asking, deque())
        if not (self._groups or self.ongoing_trials or any(self._in_hand.values())):
            self._groups.extend(self._plan())
        if not own and self._groups:
            own.extend(self._groups.popleft())
        fullest = max(self._in_hand.values(), key=len)
        if fullest:
            job = own.popleft() if own else fullest.pop()
            return {"status": TrialStatus.RUNNING, "values": dict(vars(job))}
        return {"status": TrialStatus.IDLE if self.ongoing_trials else TrialStatus.STOPPED}


class PlanTuner(Search):
    """Calls `do` for each job that reaches this process, and `done` where the oracle lives."""

    fatal = (Exception,)  # Divergence is a result; anything else would fail the next run too.

    def __init__(
        self,
        folder: Path,
        plan: Callable[[], list[list[Job]]],
        do: Callable[[Job], None],
        done: Callable[[Job], None],
    ) -> None:
        super().__init__(PlanOracle(plan), directory=str(folder), project_name=".")
        self._do = do
        self.journal.on_end = lambda trial, _: done(Job(**trial.hyperparameters.values))

    def run_trial(self, trial: Trial) -> None:
        self._do(Job(**trial.hyperparameters.values))

    def settle(self, trial: Trial, *arguments: Any, **keywords: Any) -> list[str]:
        self.run_trial(trial)
        self.oracle.update_trial(trial.trial_id, {"done": 1.0})
        return []
