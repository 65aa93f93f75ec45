"""Every private part of keras-tuner's oracles that `tuning` relies on.

Those of its tuner are overridden in `search`, and its gRPC service is in `cluster`.
"""

import copy
from collections.abc import Callable
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial
from keras_tuner.src.engine import objective as objectives
from keras_tuner.src.engine import oracle as stock

_REPLACED = ("save", "_save_trial", "_check_consecutive_failures", "get_best_trials")
# What every oracle's state holds, and a journal's trials say already.
_BASE_STATE = (
    *("ongoing_trials", "hyperparameters", "start_order", "end_order", "run_times"),
    *("retry_queue", "tried_so_far", "id_to_hash", "display"),
)


class _Silent:
    """In place of keras-tuner's display, which sorts all trials twice for each."""

    verbose = 0

    def on_trial_begin(self, trial: Trial) -> None: ...

    def on_trial_end(self, trial: Trial) -> None: ...

    def get_state(self) -> None: ...

    def set_state(self, state: None) -> None: ...


def take_over(oracle: keras_tuner.Oracle, get_best_trials: Callable[..., list[Trial]]) -> None:
    """Stop its own bookkeeping, which rewrites its whole state, in place, twice a trial."""
    vars(oracle).update(dict.fromkeys(_REPLACED, lambda *_: None))
    vars(oracle).update(_display=_Silent(), get_best_trials=get_best_trials)


def copy_fields(oracle: keras_tuner.Oracle) -> dict[str, Any]:
    kept = (*_REPLACED, "max_trials")
    return copy.deepcopy({name: x for name, x in vars(oracle).items() if name not in kept})


def own_state(oracle: keras_tuner.Oracle) -> dict[str, Any]:
    """Its seeds, and whatever its class adds."""
    return {name: x for name, x in oracle.get_state().items() if name not in _BASE_STATE}


def set_own_state(oracle: keras_tuner.Oracle, state: dict[str, Any]) -> None:
    oracle.set_state(oracle.get_state() | copy.deepcopy(state))


def add_trial(oracle: keras_tuner.Oracle, trial: Trial, has_ended: bool) -> None:
    oracle.trials[trial.trial_id] = trial
    oracle.start_order.append(trial.trial_id)
    oracle.end_order += [trial.trial_id] * has_ended
    oracle.update_space(trial.hyperparameters)
    oracle._record_values(trial)


def retries(oracle: keras_tuner.Oracle) -> list[str]:
    """The ids of the trials to hand out again, the last first."""
    return oracle._retry_queue  # type: ignore[no-any-return]


def random_values(oracle: keras_tuner.Oracle) -> dict[str, Any] | None:
    return oracle._random_values()  # type: ignore[no-any-return]


def was_tried(oracle: keras_tuner.Oracle, values: dict[str, Any]) -> bool:
    return bool(oracle._duplicate(values))


def mark_tried(oracle: keras_tuner.Oracle, values: dict[str, Any]) -> None:
    oracle._tried_so_far.add(oracle._compute_values_hash(values))


def release_lock(oracle: keras_tuner.Oracle) -> None:
    """keras-tuner keeps an oracle's lock after an exception, and the oracle itself for ever."""
    stock.LOCKS.pop(oracle, None)
    stock.THREADS.pop(oracle, None)


def set_objective(oracle: keras_tuner.Oracle, objective: Any, default: str) -> None:
    if objective is not None or isinstance(oracle.objective, objectives.DefaultObjective):
        oracle.objective = objectives.create_objective(objective or default)
