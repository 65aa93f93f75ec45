"""keras-tuner's adaptive oracles, made right for divergence and for small spaces.

Their names are the stock ones, since a journal knows its oracle by name.
"""

import math
from typing import Any

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import TrialStatus


class BayesianOptimizationOracle(keras_tuner.oracles.BayesianOptimizationOracle):
    """The stock oracle reads an infinite score as 0, which for a loss is the best there is."""

    def _vectorize_trials(self) -> tuple[np.ndarray, np.ndarray]:
        x, y = super()._vectorize_trials()
        finite = np.isfinite(y)
        return x, np.where(finite, y, y[finite].max() if finite.any() else 0.0)


class HyperbandOracle(keras_tuner.oracles.HyperbandOracle):
    """The stock oracle stops when it cannot fill a round. This one promotes from what there is."""

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        answer: dict[str, Any] = super().populate_space(trial_id)
        if answer["status"] != TrialStatus.RUNNING:
            for bracket in self._brackets:
                for place in range(1, len(bracket["rounds"])):
                    if values := self._promote(bracket, place, trial_id):
                        return {"status": TrialStatus.RUNNING, "values": values}
        return answer

    def _promote(self, bracket: dict[str, Any], place: int, trial_id: str) -> dict[str, Any]:
        rounds, number = bracket["rounds"], bracket["bracket_num"]
        earlier = [self.trials[each["id"]] for past in rounds[:place] for each in past]
        if any(trial in self.ongoing_trials.values() for trial in earlier):
            return {}
        last = [self.trials[each["id"]] for each in rounds[place - 1]]
        ranked = sorted(
            (t for t in last if t.status == TrialStatus.COMPLETED and math.isfinite(t.score)),
            key=lambda trial: trial.score,
            reverse=self.objective.direction == "max",
        )
        promoted = [each["past_id"] for each in rounds[place]]
        waiting = [trial for trial in ranked if trial.trial_id not in promoted]
        if not waiting or len(promoted) >= math.ceil(len(last) / self.factor):
            return {}
        rounds[place].append({"past_id": waiting[0].trial_id, "id": trial_id})
        return dict(waiting[0].hyperparameters.values) | {
            "tuner/trial_id": waiting[0].trial_id,
            "tuner/epochs": self._get_epochs(number, place),
            "tuner/initial_epoch": self._get_epochs(number, place - 1),
            "tuner/bracket": number,
            "tuner/round": place,
        }
