"""keras-tuner's oracles, with bookkeeping that survives a kill and costs the same each trial."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.src.engine.objective import DefaultObjective, create_objective
from keras_tuner.src.engine.oracle import LOCKS, THREADS

from tuning import storage
from tuning.errors import UsageError, unknown

# A trial brings the names of its runs' files back from a worker under this hyperparameter.
RUNS = "tuner/runs"

# The arguments that keras-tuner's tuners hand on to their oracles.
KEYWORDS = (
    "hyperparameters",
    "allow_new_entries",
    "tune_new_entries",
    "max_retries_per_trial",
    "max_consecutive_failed_trials",
)


class _Silent:
    """In place of keras-tuner's display, which sorts all trials twice for each."""

    verbose = 0

    def on_trial_begin(self, trial: Trial) -> None: ...

    def on_trial_end(self, trial: Trial) -> None: ...


class Bookkeeping(keras_tuner.Oracle):
    """Stands between `Oracle` and a subclass of it (see `mend`), and replaces how it is saved.

    keras-tuner rewrites its whole state, in place, twice a trial. Here each event appends one
    line to a journal, and a torn last line loses nothing: the runs' own files are the record.
    """

    on_end: Callable[[Trial], None] | None = None
    journal: Path | None = None

    def begin(self) -> None:
        self._display = _Silent()
        self.runs: dict[str, list[str]] = {}
        self.finalists: list[Trial] = []
        self._blank = copy.deepcopy(vars(self))

    def forget(self) -> None:
        """Back to before the first trial."""
        self.journal = None
        self.__dict__.update(copy.deepcopy(self._blank))

    def read_journal(self, path: Path, header: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        """Take up the journal if `header` accepts its first line. Returns that line, or {}."""
        self.forget()
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        try:
            first, *events = map(json.loads, lines)
        except ValueError:
            return {}
        if not header(first):
            return {}
        for event in {event["id"]: event for event in events}.values():
            self._restore(event)
        if events:
            self.set_state(events[-1]["oracle"])
        self._retry_queue.reverse()
        return dict(first)

    def start_journal(self, path: Path, header: dict[str, Any]) -> None:
        with storage.replacing(path) as partial:
            lines = [header, *map(self._event, self.trials.values())]
            partial.write_text("".join(json.dumps(x) + "\n" for x in lines), encoding="utf-8")
        self.journal = path

    def _event(self, trial: Trial) -> dict[str, Any]:
        state = trial.get_state()
        # JSON has no infinity, the score of a diverged trial.
        finite = trial.score is not None and math.isfinite(trial.score)
        return {
            "id": trial.trial_id,
            "status": trial.status,
            "hyperparameters": state["hyperparameters"],
            "score": trial.score if finite else None,
            "metrics": state["metrics"] if finite else {"metrics": {}},
            "runs": self.runs.get(trial.trial_id, []),
            "oracle": self.get_state(),
        }

    def _restore(self, event: dict[str, Any]) -> None:
        trial = Trial.from_state(event | {"trial_id": event["id"], "best_step": 0, "message": None})
        self.trials[trial.trial_id] = trial
        self.start_order.append(trial.trial_id)
        self.update_space(trial.hyperparameters)
        self._record_values(trial)
        if trial.status == TrialStatus.COMPLETED:
            trial.score = self.worst_score if trial.score is None else trial.score
            self.runs[trial.trial_id] = event["runs"]
            self.end_order.append(trial.trial_id)
        else:  # Interrupted, or failed for a reason that may be gone.
            trial.status = TrialStatus.INVALID
            self._retry_queue.append(trial.trial_id)

    @property
    def worst_score(self) -> float:
        return math.inf if self.objective.direction == "min" else -math.inf

    def get_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "seed_state": self._seed_state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.seed, self._seed_state = state["seed"], state["seed_state"]

    def save(self) -> None:
        """Nothing to do: the journal is always up to date."""

    def _save_trial(self, trial: Trial) -> None:
        if self.journal:
            with self.journal.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self._event(trial)) + "\n")

    def end_trial(self, trial: Trial) -> None:
        # A worker that was given up for dead may still report.
        if trial.trial_id in self._retry_queue:
            self._retry_queue.remove(trial.trial_id)
        holders = [name for name, t in self.ongoing_trials.items() if t.trial_id == trial.trial_id]
        runs = trial.hyperparameters.values.pop(RUNS, "").split()
        if trial.trial_id not in self.runs and trial.trial_id in self.trials:
            if trial.status == TrialStatus.COMPLETED:
                self.runs[trial.trial_id] = runs
            super().end_trial(trial)
            if self.on_end:
                self.on_end(self.trials[trial.trial_id])
        for name in holders:
            self.ongoing_trials.pop(name, None)

    def give_up_on(self, tuner_id: str) -> None:
        """Offer a silent worker's trial to the others."""
        self.tuner_ids.discard(tuner_id)
        if tuner_id in self.ongoing_trials:
            trial = self.ongoing_trials.pop(tuner_id)
            trial.status = TrialStatus.INVALID
            self._retry_queue.append(trial.trial_id)

    def release_lock(self) -> None:
        """keras-tuner keeps an oracle's lock after an exception, and the oracle itself for ever."""
        LOCKS.pop(self, None)
        THREADS.pop(self, None)

    def _check_consecutive_failures(self) -> None:
        limit = self.max_consecutive_failed_trials
        last = [self.trials[trial_id] for trial_id in self.end_order[-limit:]] if limit else []
        if len(last) == limit and all(trial.status == TrialStatus.FAILED for trial in last):
            self._save_trial(last[-1])
            raise RuntimeError(f"{limit} trials in a row raised errors.\n{last[-1].message or ''}")

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """Never one that diverged or failed. Those that were rerun with more seeds come first."""
        scored = [
            trial
            for trial in self.trials.values()
            if trial.status == TrialStatus.COMPLETED and math.isfinite(trial.score)
        ]
        sign = 1 if self.objective.direction == "min" else -1
        scored.sort(key=lambda trial: (trial not in self.finalists, sign * trial.score))
        return scored[:num_trials]


class _DivergedAsWorst(keras_tuner.oracles.BayesianOptimizationOracle):
    """The stock oracle reads an infinite score as 0, which for a loss is the best there is."""

    def _vectorize_trials(self) -> tuple[np.ndarray, np.ndarray]:
        x, y = super()._vectorize_trials()
        finite = np.isfinite(y)
        return x, np.where(finite, y, y[finite].max() if finite.any() else 0.0)


class GridOracle(keras_tuner.Oracle):
    """Every combination of the active hyperparameters, in the order they were declared.

    Args:
        sample: Draw at random, and sweep only what the draws leave over.
    """

    def __init__(self, *arguments: Any, sample: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._sample = sample
        self._swept_space = -1
        self._remaining: Iterator[dict[str, Any]] = iter(())

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        values = self._random_values() if self._sample else None
        if values is None:
            if self._swept_space != len(self.hyperparameters.space):
                self._sweep_anew()
            values = next((each for each in self._remaining if not self._duplicate(each)), None)
        if values is not None:
            return {"status": TrialStatus.RUNNING, "values": values}
        # A running trial may yet declare another hyperparameter.
        return {"status": TrialStatus.IDLE if self.ongoing_trials else TrialStatus.STOPPED}

    def _sweep_anew(self) -> None:
        space = list(self.hyperparameters.space)
        self._swept_space = len(space)
        self._remaining = _combinations(space, {})
        # Earlier trials stand for the defaults of the hyperparameters that they did not know.
        for trial in self.trials.values():
            known = {name: [value] for name, value in trial.hyperparameters.values.items()}
            self._tried_so_far.add(self._compute_values_hash(next(_combinations(space, {}, known))))


def _combinations(
    space: list[Any], values: dict[str, Any], fixed: dict[str, list[Any]] | None = None
) -> Iterator[dict[str, Any]]:
    if not space:
        yield values
        return
    first, *rest = space
    if first.name in values or not all(each.is_active(values) for each in first.conditions):
        yield from _combinations(rest, values, fixed)
        return
    # The default comes first, as in keras-tuner: a trial that declares it late runs with it.
    for value in (fixed or {}).get(first.name) or dict.fromkeys([first.default, *first.values]):
        yield from _combinations(rest, values | {first.name: value}, fixed)


def make(
    oracle: keras_tuner.Oracle | str | None,
    objective: Any,
    max_trials: int | None,
    seed: int,
    keywords: dict[str, Any],
) -> keras_tuner.Oracle:
    """The oracle that `Tuner`'s arguments ask for."""
    if max_trials is not None and max_trials < 1:
        raise UsageError(f"max_trials must be at least 1; got {max_trials}.")
    if isinstance(oracle, keras_tuner.Oracle):
        if keywords:
            raise UsageError(f"Give {', '.join(keywords)} to the oracle, since you pass one.")
        oracle.max_trials = max_trials or oracle.max_trials
        if objective is not None or isinstance(oracle.objective, DefaultObjective):
            oracle.objective = create_objective(objective or "val_loss")
        return oracle
    kinds = {
        "grid": GridOracle,
        "random": keras_tuner.oracles.RandomSearchOracle,
        "bayesian": keras_tuner.oracles.BayesianOptimizationOracle,
    }
    if oracle is None:
        oracle, keywords = "grid", keywords | {"sample": max_trials is not None}
    if oracle not in kinds:
        raise unknown("oracle (or pass a keras_tuner.Oracle)", oracle, kinds)
    if max_trials is not None:
        keywords = keywords | {"max_trials": max_trials}
    # keras-tuner takes a seed of 0 for none.
    return kinds[oracle](objective or "val_loss", seed=seed + 1, **keywords)


def mend(oracle: keras_tuner.Oracle) -> Bookkeeping:
    """Give any oracle our bookkeeping, in place. The stock grid oracle is replaced by ours."""
    kind = type(oracle)
    if kind is keras_tuner.oracles.GridSearchOracle:
        oracle.__class__ = kind = GridOracle
        vars(oracle).update(_sample=False, _swept_space=-1, _remaining=iter(()))
    if not isinstance(oracle, Bookkeeping):
        bayesian = kind is keras_tuner.oracles.BayesianOptimizationOracle
        oracle.__class__ = type(
            kind.__name__, (_DivergedAsWorst if bayesian else kind, Bookkeeping), {}
        )
    return oracle
