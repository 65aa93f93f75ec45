"""An oracle's bookkeeping, which survives a kill and costs the same each trial.

Each event appends one line, and a torn last line loses nothing: the runs' own files are the record.
A search that takes up a journal hands its finished trials out again, for the executor to confirm.
If one comes back changed, the oracle's choices rested on stale scores, and it starts again.
"""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from tuning import results, storage
from tuning.oracles import internals
from tuning.oracles.climb import SHARE

EARLIER = "searches"  # The folder of the journals that later searches have replaced.


class Journal:
    """Stands between a search and its oracle. Until `start`, it writes nothing.

    Attributes:
        runs: The keys of each completed trial's runs.
        header: The first line of the journal that it has taken up, or {}.
        on_end: Gets each trial that has ended, and whether it merely confirmed an earlier result.
    """

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        self.oracle = oracle
        internals.take_over(oracle, self.best_trials)
        self.on_end: Callable[[Trial, bool], None] = lambda trial, confirmed: None
        self._blank: dict[str, Any] = {}
        self._path: Path | None = None
        self._clear()

    def _clear(self) -> None:
        self.header: dict[str, Any] = {}
        self.is_finished = False
        self.runs: dict[str, list[str]] = {}
        self.skipped: set[str] = set()
        self._events: dict[str, dict[str, Any]] = {}
        self._reruns: dict[str, dict[str, Any]] = {}
        self._unconfirmed: dict[str, Trial] = {}
        self._is_stale, self._errors_in_a_row = False, 0

    def identity(self, *more: Any) -> str:
        """Call it once, before any trial. Progress carries over only to a search with the same."""
        oracle, self._blank = self.oracle, internals.copy_fields(self.oracle)
        state = {k: v for k, v in internals.own_state(oracle).items() if not k.startswith("seed")}
        space = oracle.hyperparameters.get_config()["space"]
        return storage.digest([type(oracle).__name__, state, space, str(oracle.objective), *more])

    def forget(self) -> None:
        """Back to before the first trial."""
        if self.oracle.trials:
            workers = self.oracle.tuner_ids
            vars(self.oracle).update(copy.deepcopy(self._blank), tuner_ids=workers)
        self._clear()

    def load(self, folder: Path, identity: str) -> None:
        """Take up the folder's latest journal of such a search, if it has one."""
        self._path = None
        self.forget()
        earlier = sorted((folder / EARLIER).glob("*.jsonl"), reverse=True)
        for path in filter(Path.exists, [folder / results.JOURNAL, *earlier]):
            lines = results.read_journal(path)
            if lines and lines[0].get("search") == identity:
                self._restore(lines[0], lines[1:])
                return

    def _restore(self, header: dict[str, Any], lines: list[dict[str, Any]]) -> None:
        self.header, self.is_finished = header, any("finished" in line for line in lines)
        events = [line for line in lines if "id" in line]
        self._events = {event["id"]: event for event in events}
        for event in self._events.values():
            # keras-tuner changes the state that it reads.
            state = copy.deepcopy(event) | {
                "trial_id": event["id"],
                "best_step": 0,
                "message": None,
            }
            trial, completed = Trial.from_state(state), event["status"] == TrialStatus.COMPLETED
            if completed:
                trial.score = self.worst_score if trial.score is None else trial.score
                self.runs[trial.trial_id] = event["runs"]
            else:  # Interrupted, or failed for a reason that may be gone.
                trial.status = TrialStatus.INVALID
                internals.retries(self.oracle).insert(0, trial.trial_id)
            internals.add_trial(self.oracle, trial, has_ended=completed)
        if events:
            internals.set_own_state(self.oracle, events[-1]["oracle"])
        self._show_reruns(next((x["reruns"] for x in reversed(lines) if "reruns" in x), {}))

    def start(self, folder: Path, header: dict[str, Any]) -> None:
        """Write from now on, and have the trials so far confirmed."""
        self._path, reruns, taken_up = folder / results.JOURNAL, self._reruns, self.header
        self._show_reruns({})
        self._reruns, self.is_finished = reruns, False
        self.header = {"format": results.FORMAT, **header}
        current = results.read_journal(self._path)[:1] if self._path.exists() else []
        self._write(replaces_another=current != [taken_up])
        for trial_id in reversed(self.runs):
            before = self.oracle.trials[trial_id]
            # With the first space alone, it must declare again whatever it declared late.
            hyperparameters = self._blank["hyperparameters"].copy()
            hyperparameters.values = dict(before.hyperparameters.values)
            self.oracle.trials[trial_id] = Trial(hyperparameters, trial_id, TrialStatus.INVALID)
            self.oracle.end_order.remove(trial_id)
            internals.retries(self.oracle).append(trial_id)
            self._unconfirmed[trial_id] = before
        self.runs = {}

    def _write(self, replaces_another: bool) -> None:
        assert self._path is not None
        if replaces_another and self._path.exists():
            folder = self._path.with_name(EARLIER)
            numbers = [int(x.stem) for x in folder.glob("*.jsonl") if x.stem.isdecimal()]
            with storage.replacing(folder / f"{max(numbers, default=0) + 1:06}.jsonl") as partial:
                partial.write_bytes(self._path.read_bytes())
        events = list(self._events.values())
        events[-1:] = [last | {"oracle": internals.own_state(self.oracle)} for last in events[-1:]]
        with storage.replacing(self._path) as partial:
            lines = [self.header, *events, {"reruns": self._reruns}]
            partial.write_text("".join(json.dumps(x) + "\n" for x in lines), encoding="utf-8")

    def _append(self, line: dict[str, Any]) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def _note(self, trial: Trial) -> None:
        state = trial.get_state()
        # JSON has no infinity, the score of a diverged trial.
        finite = trial.score is not None and math.isfinite(trial.score)
        event = self._events[trial.trial_id] = {
            "id": trial.trial_id,
            "status": trial.status,
            "hyperparameters": state["hyperparameters"],
            "score": trial.score if finite else None,
            "metrics": state["metrics"] if finite else {"metrics": {}},
            "runs": self.runs.get(trial.trial_id, []),
        }
        self._append(event | {"oracle": internals.own_state(self.oracle)})

    def create_trial(self, tuner_id: str) -> Trial:
        oracle = self.oracle
        if self._is_stale and not oracle.ongoing_trials:
            header = self.header
            self.forget()
            self.header = header
            self._write(replaces_another=True)
        is_held = self._is_stale or (self._unconfirmed and not internals.retries(oracle))
        if is_held and tuner_id not in oracle.ongoing_trials:
            oracle.tuner_ids.add(tuner_id)
            return Trial(keras_tuner.HyperParameters(), status=TrialStatus.IDLE)
        trial: Trial = oracle.create_trial(tuner_id)
        if trial.status == TrialStatus.RUNNING and trial.trial_id not in self._events:
            self._drop_reruns()  # They would rank above a better trial that is new.
            self._note(trial)
        return trial

    def before_end(self, trial: Trial, runs: list[str]) -> bool:
        """Call this before the oracle's `end_trial`. False if another worker has ended it."""
        trial_id, retries = trial.trial_id, internals.retries(self.oracle)
        if trial_id in retries:  # A worker that was given up for dead may still report.
            retries.remove(trial_id)
        if trial_id in self.runs or trial_id not in self.oracle.trials:
            self._release(trial_id)
            return False
        if trial.status == TrialStatus.COMPLETED:
            self.runs[trial_id] = runs
        elif trial.status == TrialStatus.FAILED:  # An error makes it invalid, at first.
            self.skipped.add(trial_id)
        return True

    def after_end(self, trial_id: str) -> None:
        trial = self.oracle.trials[trial_id]
        self._release(trial_id)
        if trial.status == TrialStatus.INVALID:  # It will be retried.
            return
        is_same = self.runs.get(trial_id) == self._events.get(trial_id, {}).get("runs")
        if before := self._unconfirmed.pop(trial_id, None):
            self._is_stale |= not self._agrees(trial, before)
            trial.hyperparameters = before.hyperparameters
        if not is_same:
            self._drop_reruns()
        if not self._is_stale:
            self._note(trial)
            self.on_end(trial, is_same)
        self._count_errors(trial)

    def _agrees(self, now: Trial, before: Trial) -> bool:
        first = {each.name for each in self._blank["hyperparameters"].space}
        late = [each.get_config() for each in now.hyperparameters.space if each.name not in first]
        known = [each.get_config() for each in before.hyperparameters.space]
        return (
            now.status == TrialStatus.COMPLETED
            and math.isclose(now.score, before.score, rel_tol=1e-6)
            and all(each in known for each in late)
        )

    def _count_errors(self, trial: Trial) -> None:
        if trial.trial_id not in self.skipped:
            failed = trial.status == TrialStatus.FAILED
            self._errors_in_a_row = self._errors_in_a_row + 1 if failed else 0
        limit = self.oracle.max_consecutive_failed_trials
        if limit and self._errors_in_a_row == limit:
            raise RuntimeError(f"{limit} trials in a row raised errors.\n{trial.message or ''}")

    def _release(self, trial_id: str) -> None:
        ongoing = self.oracle.ongoing_trials
        for name in [name for name, trial in ongoing.items() if trial.trial_id == trial_id]:
            del ongoing[name]

    def give_up_on(self, tuner_id: str) -> None:
        """Offer a silent worker's trial to the others."""
        self.oracle.tuner_ids.discard(tuner_id)
        if tuner_id in self.oracle.ongoing_trials:
            trial = self.oracle.ongoing_trials.pop(tuner_id)
            trial.status = TrialStatus.INVALID
            internals.retries(self.oracle).append(trial.trial_id)

    def finish(self) -> None:
        self.is_finished = True
        self._append({"finished": True})
        self._show_reruns(self._reruns)

    def add_reruns(self, folder: Path, reruns: dict[str, dict[str, Any]]) -> None:
        """`reruns` has the `runs` and the `score` of trials that have had more seeds."""
        self._show_reruns(reruns)
        path = folder / results.JOURNAL
        if path.exists() and results.read_journal(path)[:1] == [self.header]:
            self._append({"reruns": reruns})
        else:  # Another search has used the folder since.
            self._write(replaces_another=True)
            self._append({"finished": True})

    def _drop_reruns(self) -> None:
        if self._reruns:
            self._reruns = {}
            self._append({"reruns": {}})

    def _show_reruns(self, reruns: dict[str, dict[str, Any]]) -> None:
        for trial_id in self._reruns.keys() | reruns.keys():
            shown = reruns.get(trial_id, self._events[trial_id])
            self.runs[trial_id] = shown["runs"]
            score = self.worst_score if shown["score"] is None else shown["score"]
            self.oracle.trials[trial_id].score = score
        self._reruns = reruns

    @property
    def worst_score(self) -> float:
        return math.inf if self.oracle.objective.direction == "min" else -math.inf

    def best_trials(self, num_trials: int = 1) -> list[Trial]:
        """Never one that diverged or failed. Reruns come first, and a climb's short trials last."""
        scored = [
            trial
            for trial in self.oracle.trials.values()
            if trial.status == TrialStatus.COMPLETED and math.isfinite(trial.score)
        ]
        sign = 1 if self.oracle.objective.direction == "min" else -1

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            is_short = SHARE in trial.hyperparameters.values
            return trial.trial_id not in self._reruns, is_short, sign * trial.score

        return sorted(scored, key=rank)[:num_trials]
