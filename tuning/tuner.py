"""`Tuner`: a keras-tuner search over the user's own model."""

import functools
import inspect
import math
import statistics
import uuid
import warnings
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.engine.tuner import maybe_distribute

from tuning import display, results, storage
from tuning.engine import evidence, executor, interception, trial, tuner_folder, weights
from tuning.engine.folders import SearchFolder
from tuning.engine.folds import Folds
from tuning.engine.history import History
from tuning.engine.model_task import ModelTask
from tuning.engine.trial import Stored
from tuning.engine.user_fit import UserFits
from tuning.errors import UsageError
from tuning.loop import devices, keras_internals, randomness
from tuning.oracles import choice, cluster
from tuning.oracles.climb import SHARE, PlanningOracle
from tuning.oracles.search import ModelSearch
from tuning.results import Configuration, Results, Run, winners


class Tuner(ModelSearch):
    """Searches `build(hp)` as keras-tuner does, but for schedules that run to the end.

    It sets each trial's horizon, scores the weights that a trial leaves, takes divergence as a
    result, resumes after a kill, and compiles once for trials that compute the same thing.
    docs/tuning.md has the details.

    Args:
        hypermodel: `build(hp)`, which returns a compiled model, or a `keras_tuner.HyperModel`.
        objective: The metric that ranks trials, or a `keras_tuner.Objective`.
        max_trials: By default, the whole grid is tried. With a number, that many are drawn from it.
        seed: The first run's seed, which also seeds the oracle.
        oracle: "grid", "random", "bayesian", "hyperband", "climb", or any
            `keras_tuner.Oracle`.
        folds: Cross-validate: a count, a scikit-learn splitter, or pairs of row indices.
        overwrite: Delete what Tuners have written to the folder.
        resume: Reuse a finished search's runs even where they cannot be checked.
        **keywords: `directory`, `project_name`, `executions_per_trial`, and the other arguments
            of keras-tuner's tuners.
    """

    def __init__(
        self,
        hypermodel: Any = None,
        objective: Any = None,
        max_trials: int | None = None,
        seed: int | None = 0,
        *,
        oracle: keras_tuner.Oracle | str | None = None,
        folds: Any = None,
        overwrite: bool = False,
        resume: bool = False,
        **keywords: Any,
    ) -> None:
        if isinstance(hypermodel, keras_tuner.Oracle):  # The order of `keras_tuner.Tuner`.
            oracle, hypermodel, objective = hypermodel, objective, None
        if hypermodel is None and not self._has_own_run_trial:
            raise UsageError("Received `hypermodel=None`: pass `build`, or override `run_trial`.")
        self.seed = seed or 0
        for_oracle = {key: keywords.pop(key) for key in choice.KEYWORDS if key in keywords}
        oracle = choice.make(oracle, objective, max_trials, self.seed, for_oracle)
        super().__init__(oracle, hypermodel, **keywords)
        if self.executions_per_trial < 1:
            raise UsageError(
                f"executions_per_trial must be at least 1; got {self.executions_per_trial}."
            )
        self._folds = None if folds is None else Folds(folds, self.seed)
        self._files = SearchFolder(self.folder)
        self._executor, self._fits = executor.Executor(self._files), UserFits()
        self._executor.trusting = resume
        self._request: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self._inputs, self._verbose = "", True
        self._seeds = range(self.seed, self.seed + self.executions_per_trial)
        self._inner_runs: list[Stored] = []
        self._identity = self.journal.identity(
            (self.seed, self.executions_per_trial), *[repr(self._folds)] * (folds is not None)
        )
        self.journal.on_end = self._report
        if overwrite and self.role != "worker":
            tuner_folder.remove_searches(self.folder)
        self.reload()

    @property
    def _has_own_run_trial(self) -> bool:
        return type(self).run_trial is not Tuner.run_trial

    def reload(self) -> None:
        """Take up the folder's latest search over this space, as the constructor does."""
        if self.role != "worker":
            self.journal.load(self.folder, self._identity)

    def search(self, *positional: Any, **keywords: Any) -> None:
        """Takes the arguments of `keras.Model.fit`. The same call resumes an unfinished search."""
        self._request = positional, keywords = self._read_request(positional, keywords)
        self._executor.tell = functools.cache(display.warn)
        self._fits.note = functools.cache(self._say)
        self._files.look_again()
        self._say(f"Searching on {devices.default_device()}.")
        if self.role == "worker":
            cluster.await_chief()
            self._join_chief()
            self.run_trials(*positional, **keywords)
            return
        tuner_folder.check_is_free(self.folder)
        with storage.locked(self.folder):
            if self.role == "alone":
                storage.remove_partial_files(self.folder)
            self._start_journal()
            results.write_search(self.folder, self.project_name, None)
            self.run_trials(*positional, **keywords)
            self.journal.finish()
            found = self._publish()
        failed = [t for t in self.journal.oracle.trials.values() if t.status == TrialStatus.FAILED]
        if failed and not found.runs:
            raise RuntimeError(f"No trial could be trained.\n{failed[-1].message or ''}")
        self._summarise(found)

    def run_trial(self, trial: Trial, *positional: Any, **keywords: Any) -> Any:
        """Build and fit the model for each seed and fold, and return a `History` of each.

        As in keras-tuner, a subclass may change the arguments and call this, or do all itself.
        """
        folds = range(self._folds.count(positional, keywords)) if self._folds else [None]
        runs = [
            self._run(trial, seed, fold, positional, keywords)
            for seed in self._seeds
            for fold in folds
        ]
        self._inner_runs += runs
        curves = (
            {k: v for k, v in x.run.curves.items() if k not in results.NAMED_CURVES} for x in runs
        )
        return [History(own, x.run.scores) for own, x in zip(curves, runs, strict=True)]

    def rerun_best(self, num_trials: int = 3, seeds: int = 5) -> list[Configuration]:
        """Bring the best few trials up to `seeds` seeds, and rank them by their new means.

        Call it after `search`. `get_best_hyperparameters` and `get_best_models` follow the result,
        also in a later process.
        """
        if self._request is None or self.role == "worker":
            raise UsageError("Call rerun_best after search, and not on a worker.")
        reruns: dict[str, dict[str, Any]] = {}
        with storage.locked(self.folder):
            for best in self.journal.best_trials(num_trials):
                runs = list(map(self._files.read, self.journal.runs[best.trial_id]))
                for seed in range(runs[-1].run.seed + 1, self.seed + seeds):
                    runs += self._runs_of(best, range(seed, seed + 1), *self._request)
                score = Configuration([each.run for each in runs]).mean("validation")
                reruns[best.trial_id] = {"runs": [each.key for each in runs], "score": score}
            self.journal.add_reruns(self.folder, reruns)
            self._publish()
        keys = [key for each in reruns.values() for key in each["runs"]]
        return self.results(keys).configurations()

    def get_best_hyperparameters(self, num_trials: int = 1) -> list[keras_tuner.HyperParameters]:
        self._check_has_searched()
        return list(super().get_best_hyperparameters(num_trials))

    def get_best_models(self, num_models: int = 1) -> list[keras.Model]:
        """The best trials' models, each with the weights that its first run was scored on."""
        self._check_has_searched()
        return list(super().get_best_models(num_models))

    def load_model(self, trial: Trial) -> keras.Model:
        if trial.trial_id not in self.journal.runs:
            raise UsageError(
                f"Trial {trial.trial_id} has no model here. Ask the chief, not a worker."
            )
        key = self.journal.runs[trial.trial_id][0]
        if self._files.run_path(key).exists():
            run = self._files.read(key).run
            if self.hypermodel is None or (not run.weights and (run.evidence or run.unchecked)):
                raise UsageError(f"Trial {trial.trial_id} left no model that `build` could make.")
            key = run.weights or key
        keras_internals.restart_names()
        randomness.set_seed(self.seed)
        model = self.build_model(trial.hyperparameters.copy())
        with maybe_distribute(self.distribution_strategy):
            weights.restore(model, self._files.weights_path(key), check=True)
        return model

    def results(self, keys: list[str] | None = None) -> Results:
        """This search's runs, or those with these keys."""
        present = (key for key in keys or self._keys() if self._files.run_path(key).exists())
        runs = [self._files.read(key).run for key in present]
        return Results(self.project_name, runs, None, closed=self._closed())

    def edges(self) -> dict[str, str]:
        """{name: "lowest" or "highest"} where the best value is at an end of those tried."""
        configurations = self.results().configurations()
        return winners.edges(configurations, self._closed()) if configurations else {}

    def settle(self, trial: Trial, *positional: Any, **keywords: Any) -> list[str]:
        trial.hyperparameters.ensure_active_values()
        with display.progress(self._verbose) as bar:
            steps = bar.add_task(self._label(trial), total=None)
            self._executor.watch = lambda x: bar.update(
                steps, total=x.planned_steps, completed=x.step
            )
            runs = self._runs_of(trial, self._seeds_of(trial), positional, keywords)
        if not self._reported_by_user(trial):
            self.oracle.update_trial(trial.trial_id, self._metrics([each.run for each in runs]))
        return [each.key for each in runs]

    def _seeds_of(self, trial: Trial) -> range:
        return range(self.seed, self.seed + self.executions_per_trial)

    def _read_request(
        self, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._verbose = keywords.get("verbose", 1) != 0
        if not (self._has_own_run_trial or self.has_own_fit):
            positional, keywords = (), interception.name_arguments(positional, keywords)
            epochs = keywords.setdefault("epochs", 1)
            if not isinstance(epochs, int) or epochs < 1:
                raise UsageError(f"epochs must be a whole number, at least 1; got {epochs!r}.")
        # A line for each trial takes the place of Keras's bars, unless the code asks for `verbose`.
        code = self.run_trial if self._has_own_run_trial else self.hypermodel.fit
        described = {k: v for k, v in keywords.items() if k not in ("verbose", "callbacks")}
        if "verbose" not in inspect.signature(code).parameters:
            keywords = {name: value for name, value in keywords.items() if name != "verbose"}
        self._inputs = evidence.digest_arguments([positional, described])
        return positional, keywords

    def _start_journal(self) -> None:
        journal = self.journal
        self.reload()
        before = journal.header
        is_new = journal.is_finished or "attempt" not in before
        self._executor.search = uuid.uuid4().hex[:8] if is_new else before["attempt"]
        header: dict[str, Any] = {"search": self._identity, "inputs": self._inputs}
        header["sample"] = getattr(journal.oracle, "sample", None)
        shrunk = len(journal.oracle.trials) > (journal.oracle.max_trials or math.inf)
        if shrunk or not header.items() <= before.items():
            journal.forget()
        elif is_new and not self._executor.trusting:
            unchecked = [run.unchecked for run in self.results().runs if run.unchecked]
            if unchecked:
                self._executor.tell(executor.retraining(unchecked[0]))
                journal.forget()
        journal.start(self.folder, header | {"attempt": self._executor.search})

    def _join_chief(self) -> None:
        path = self.folder / results.JOURNAL
        if not path.exists():
            raise UsageError(f"The chief's search is not in {self.folder}: all must share it.")
        header = results.read_journal(path)[0]
        if header["inputs"] != self._inputs:
            raise UsageError("This worker's data or arguments differ from the chief's.")
        self._executor.search = header["attempt"]

    def _runs_of(
        self, trial: Trial, seeds: range, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Stored]:
        if "tuner/epochs" in trial.hyperparameters.values:
            # A promoted trial starts anew, so that each budget gets a complete decay.
            keywords = keywords | {"epochs": trial.hyperparameters.values["tuner/epochs"]}
        usual, self._seeds, self._inner_runs = self._seeds, seeds, []
        try:
            if not self._has_own_run_trial:
                self.run_trial(trial, *positional, **keywords)
                return self._inner_runs

            def code(task: ModelTask) -> Any:
                self._inner_runs = task.inner_runs
                returned = self.run_trial(trial, *positional, **keywords)
                if reported := self._reported_by_user(trial):
                    warnings.warn(_UPDATE_TRIAL, DeprecationWarning, stacklevel=2)
                    return reported
                self.check_result(returned, "Tuner.run_trial()")
                return returned

            own = self._executor.run(self._task(trial, keywords, code), _plan(seeds[0]))
            return [own] if own else self._inner_runs
        finally:
            self._seeds = usual

    def _run(
        self,
        trial: Trial,
        seed: int,
        fold: int | None,
        positional: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Stored:
        count = self._folds.count(positional, keywords) if self._folds else 1
        execution = (seed - self.seed) * count + (fold or 0)

        def code(task: ModelTask) -> Any:
            own, named = positional, keywords
            if self._folds and fold is not None:
                own, named = self._folds.arguments(fold, positional, keywords)
            callbacks = self.callbacks_for(trial, named.get("callbacks"), execution)
            callbacks += [task.best_epoch] * self.has_own_fit
            self.on_built = task.built
            try:
                returned = self.build_and_fit(trial, *own, **named | {"callbacks": callbacks})
            finally:
                del self.on_built
            if returned is not None or not task.has_fitted:
                self.check_result(returned, "HyperModel.fit()")
            return returned

        is_plain, is_first = not self.has_own_fit, execution == 0
        task = self._task(trial, keywords, code, is_plain=is_plain, keeps_weights=is_first)
        # A `run_trial` of the user's may have changed the arguments.
        if self._has_own_run_trial and self.has_own_fit:
            task.inputs = evidence.digest_arguments([positional, keywords | {"callbacks": None}])
        stored = self._executor.run(task, _plan(seed, fold))
        assert stored is not None
        return stored

    def _task(self, trial: Trial, keywords: dict[str, Any], code: Any, **fields: Any) -> ModelTask:
        def settings() -> dict[str, Any]:
            epochs = keywords.get("epochs")
            return ({"epochs": epochs} if isinstance(epochs, int) else {}) | _values(trial)

        return ModelTask(
            code=code,
            current_settings=settings,
            objective=self.journal.oracle.objective,
            fits=self._fits,
            inputs=self._inputs,
            share=trial.hyperparameters.values.get(SHARE, 1.0),
            **fields,
        )

    def _reported_by_user(self, trial: Trial) -> dict[str, float]:
        """What a `run_trial` has told the oracle itself, as keras-tuner still allows."""
        if not self._has_own_run_trial or trial.status != TrialStatus.RUNNING:
            return {}
        name, metrics = self.oracle.objective.name, self.oracle.get_trial(trial.trial_id).metrics
        return {name: metrics.get_best_value(name)} if metrics.exists(name) else {}

    def _metrics(self, runs: list[Run]) -> dict[str, float]:
        """What the oracle is told. If any run diverged, the score is the worst there is."""
        objective = self.journal.oracle.objective
        parts = getattr(objective, "name_to_direction", {})
        if (score := Configuration(runs).mean("validation")) is None:
            return dict.fromkeys([*parts, objective.name], self.journal.worst_score)
        names = [x for x in runs[0].scores if all(run.scores.get(x) is not None for run in runs)]
        means = {name: statistics.fmean(run.scores[name] for run in runs) for name in names}
        return dict.fromkeys(parts, score) | means | {objective.name: score}

    def _closed(self) -> list[str]:
        """The hyperparameters for which "extend the grid" is no advice."""
        oracle = self.journal.oracle
        space = oracle.hyperparameters.space
        closed = [each.name for each in space if getattr(each, "ordered", True) is False]
        return closed + ["learning_rate"] * isinstance(oracle, PlanningOracle)

    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for each in self.journal.runs.values() for key in each))

    def _publish(self) -> Results:
        results.write_search(self.folder, self.project_name, self._keys(), closed=self._closed())
        found = self.results()
        settings = (run.settings for run in found.runs)
        marks = ("fold", "shortened", "fresh_seed")
        used = [mark for mark in marks if any(getattr(run, mark) for run in found.runs)]
        results.Table(self.folder, settings, used).write(found.runs)
        return found

    def _check_has_searched(self) -> None:
        if self.role == "worker" or self.journal.oracle.trials:
            return
        if any((self.folder / name).exists() for name in (results.JOURNAL, "oracle.json")):
            raise UsageError(
                f"{self.folder} holds no search with this space, objective, oracle and seed, "
                "only another Tuner's or keras-tuner's. Call `search` first."
            )

    def _say(self, line: str) -> None:
        if self._verbose:
            display.say(line)

    def _label(self, trial: Trial) -> str:
        own = trial.hyperparameters.values
        budget = {"epochs": own["tuner/epochs"]} if "tuner/epochs" in own else {}
        values = display.pairs(budget | _values(trial)) + ", short" * (SHARE in own)
        return f"Trial {trial.trial_id} ({values})"

    def _outcome(self, trial: Trial, confirmed: bool) -> str:
        if trial.trial_id in self.journal.skipped:
            return f"skipped. {trial.message or ''}"
        if trial.status != TrialStatus.COMPLETED:
            return "raised an error"
        score = f"{self.oracle.objective.name} {trial.score:.5g}"
        return (score if math.isfinite(trial.score) else "diverged") + ", as before" * confirmed

    def _report(self, trial: Trial, confirmed: bool) -> None:
        self._say(f"{self._label(trial)}: {self._outcome(trial, confirmed)}")

    def _summarise(self, found: Results) -> None:
        ranked = found.configurations()
        if not ranked or ranked[0].diverged:
            self._say("Every trial diverged. Try lower learning rates.")
            return
        score = display.scores({self.oracle.objective.name: ranked[0].mean("validation")})
        self._say(f"Best: {score} ({display.pairs(ranked[0].settings)}). Results: {self.folder}")
        for warning in winners.edge_warnings(ranked, found.closed):
            self._say(warning)


_UPDATE_TRIAL = (
    "keras-tuner deprecates `self.oracle.update_trial` in `run_trial`. Please remove the call, and "
    "return the metrics."
)


def _plan(seed: int, fold: int | None = None) -> trial.Trial:
    """Its settings are the task's to give, as the code may declare some late."""
    return trial.Trial({}, seed, fold)


def _values(trial: Trial) -> dict[str, Any]:
    return {k: v for k, v in trial.hyperparameters.values.items() if not k.startswith("tuner/")}
