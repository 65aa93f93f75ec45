"""`Tuner`: a keras-tuner search over the user's own model."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.src.engine.tuner import maybe_compute_model_size
from keras_tuner.src.engine.tuner_utils import TunerCallback

import keras_demon
from tuning import display, results, storage
from tuning.errors import UsageError
from tuning.loop import History, Snapshot
from tuning.loop import keras_internals as hooks
from tuning.oracles import journal as oracles
from tuning.oracles.search import Search
from tuning.results import winners
from tuning.search import arguments, fitting, scoring
from tuning.search.fingerprint import Fingerprint

JOURNAL = "oracle.jsonl"
_HOOKS = ("on_batch_begin", "on_batch_end", "on_epoch_begin", "on_epoch_end")

# A change to one of these callbacks makes earlier results stale; the others only watch.
_STEERING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    keras_demon.DecayOnPlateau,
    keras_demon.DemonOnPlateau,
)


@dataclasses.dataclass(frozen=True)
class _Request:
    """One call of `search`. `inputs` is a digest of all in it that bears on a run, but `epochs`."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    inputs: str
    fitter: fitting.Fitter | None


class Tuner(Search):
    """Searches `build(hp)` as keras-tuner does, but for schedules that run to the end.

    It sets each trial's horizon, scores the last epoch, takes divergence as a result, keeps every
    seed's curves, resumes after a kill, and compiles once for trials that differ only in the
    optimizer's values. docs/tuning.md has the details.

    Args:
        hypermodel: `build(hp)`, which returns a compiled model, or a `keras_tuner.HyperModel`.
        objective: The metric that ranks trials, or a `keras_tuner.Objective`.
        max_trials: By default, the whole grid is tried. With a number, that many are drawn from it.
        oracle: "grid", "random", "bayesian", or any `keras_tuner.Oracle`, such as Hyperband's.
        seed: The first run's seed, which also seeds the oracle.
        executions_per_trial: How many seeds each trial runs with. Its score is their mean.
        **keywords: `directory`, `project_name`, `overwrite` and the rest of `keras_tuner.Tuner`'s.
    """

    def __init__(
        self,
        hypermodel: Any,
        objective: Any = None,
        max_trials: int | None = None,
        *,
        oracle: keras_tuner.Oracle | str | None = None,
        seed: int | None = 0,
        **keywords: Any,
    ) -> None:
        self.seed = seed or 0
        for_oracle = {key: keywords.pop(key) for key in oracles.KEYWORDS if key in keywords}
        oracle = oracles.make(oracle, objective, max_trials, self.seed, for_oracle)
        super().__init__(oracle, hypermodel=hypermodel, **keywords)
        if self.executions_per_trial < 1:
            raise UsageError(
                f"executions_per_trial must be at least 1; got {self.executions_per_trial}."
            )
        self._request: _Request | None = None
        self._verbose = True
        draws = Fingerprint([type(self.hypermodel), vars(self.hypermodel)]).is_random
        self._set_seed = keras.utils.set_random_seed if draws else hooks.seed_keras
        self._identity = self._identify_search()
        self.books.on_end = self._report
        # So that `get_best_models` works in a new process, without a search.
        self.books.read_journal(
            self.folder / JOURNAL, lambda line: line["search"] == self._identity
        )

    def search(self, *positional: Any, **keywords: Any) -> None:
        """Takes the arguments of `keras.Model.fit`. The same call resumes an unfinished search."""
        self._request = request = self._read_request(positional, keywords)
        if self.role == "worker":
            self.run_trials()
            return
        with storage.locked(self.folder):
            if self.role == "alone":
                storage.remove_partial_files(self.folder)
            header = {"search": self._identity, "inputs": request.inputs, "epochs": request.epochs}
            self.books.read_journal(self.folder / JOURNAL, header.__eq__)
            if not self._journal_is_current():
                self.books.forget()
            self.books.start_journal(self.folder / JOURNAL, header)
            results.write_search(self.folder, self.project_name, request.inputs, None)
            self.run_trials()
            found = self._publish()
        failed = [t for t in self.books.trials.values() if t.status == TrialStatus.FAILED]
        if failed and not found.runs:
            raise RuntimeError(f"Every trial raised an error.\n{failed[-1].message or ''}")
        if self._verbose:
            self._summarise(found)

    def run_trial(self, trial: Trial) -> dict[str, float]:
        trial.hyperparameters.ensure_active_values()
        runs = dict(
            self._run(trial, self.seed + offset) for offset in range(self.executions_per_trial)
        )
        trial.hyperparameters.values[oracles.RUNS] = " ".join(runs)
        return scoring.mean_metrics(self.books, list(runs.values()))

    def rerun_best(self, num_trials: int = 3, seeds: int = 5) -> list[results.Configuration]:
        """Bring the best few trials up to `seeds` seeds, and rank them by their new means.

        Call it after `search`. `get_best_hyperparameters` and `get_best_models` follow the result.
        """
        if self._request is None or self.role == "worker":
            raise UsageError("Call rerun_best after search, and not on a worker.")
        self.books.journal = None  # The journal keeps the search's own scores.
        with storage.locked(self.folder):
            best = self.books.get_best_trials(num_trials)
            count = max(seeds, self.executions_per_trial)
            for trial in best:
                runs = dict(self._run(trial, self.seed + offset) for offset in range(count))
                self.books.runs[trial.trial_id] = list(runs)
                trial.score = scoring.mean_metrics(self.books, list(runs.values()))[
                    self.books.objective.name
                ]
            self.books.finalists = best
            keys = [self.books.runs[trial.trial_id] for trial in best]
            self._publish()
        runs_of_best = [self._read(key) for each in keys for key in each]
        return results.Results(self.project_name, runs_of_best, None).configurations()

    def load_model(self, trial: Trial) -> keras.Model:
        """A trial's model, with the weights of its first seed's last epoch."""
        key = self._keys_of(trial)[0]
        model = self._build(trial.hyperparameters, self.seed)
        if not fitting.is_built(model):
            config = results.read_document(self._weights(key).with_suffix(".json"))["build"]
            model.build_from_config(keras.saving.deserialize_keras_object(config))
        Snapshot.load(self._weights(key)).restore(model.weights)
        return model

    def edges(self) -> dict[str, str]:
        """{name: "lowest" or "highest"} where the best value is at an end of those tried."""
        configurations = results.read(self.folder).configurations()
        return winners.edges(configurations) if configurations else {}

    def _read_request(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> _Request:
        own_fit = type(self.hypermodel).fit is not keras_tuner.HyperModel.fit
        if not own_fit:
            positional, keywords = (), arguments.name_arguments(positional, keywords)
        self._verbose = keywords.pop("verbose", 1) != 0
        callbacks = list(keras.tree.flatten(keywords.pop("callbacks", None) or []))
        callbacks = [each for each in callbacks if not isinstance(each, keras_demon.FitHorizon)]
        epochs = keywords.get("epochs", 1) if own_fit else keywords.pop("epochs", 1)
        validates = keywords.get("validation_split") or "validation_data" in keywords
        if not own_fit and not validates and self.books.objective.name.startswith("val_"):
            raise UsageError(
                f"{self.books.objective.name} needs validation_data or validation_split."
            )
        if not isinstance(epochs, int) or epochs < 1:
            raise UsageError(f"epochs must be a whole number, at least 1; got {epochs!r}.")
        steering = [callback for callback in callbacks if isinstance(callback, _STEERING)]
        described = {**keywords, "": [positional, steering, str(self.books.objective)]}
        fitter = None if own_fit else fitting.Fitter(keywords)
        return _Request(
            positional, keywords, epochs, callbacks, arguments.describe_arguments(described), fitter
        )

    def _identify_search(self) -> str:
        """An oracle's progress carries over only to a search that agrees in all of this."""
        books = self.books
        state = {k: v for k, v in books.get_state().items() if k not in ("seed", "seed_state")}
        space = books.hyperparameters.get_config()["space"]
        seeds = self.seed, self.executions_per_trial
        return storage.digest([type(books).__name__, state, space, str(books.objective), seeds])

    def _journal_is_current(self) -> bool:
        """False if `build` makes other models now, a result is gone, or max_trials has shrunk."""
        if len(self.books.trials) > (self.books.max_trials or math.inf):
            return False
        for trial_id, keys in self.books.runs.items():
            hp = self.books.trials[trial_id].hyperparameters.copy()
            key = self._key(hp, self.seed, Fingerprint(self._build(hp, self.seed)))
            if key != keys[0] or not all(results.run_path(self.folder, k).exists() for k in keys):
                return False
        return True

    def _run(self, trial: Trial, seed: int) -> tuple[str, results.Run]:
        """One seed of a trial, unless the folder has it."""
        hp = trial.hyperparameters
        model = self._build(hp, seed)
        fingerprint = Fingerprint(model)
        key = self._key(hp, seed, fingerprint)
        if not results.run_path(self.folder, key).exists():
            began = time.perf_counter()
            was_built = fitting.is_built(model)
            optimizer = scoring.describe_optimizer(getattr(model, "optimizer", None))
            model, history = self._train(trial, model, fingerprint, seed)
            history.seconds = time.perf_counter() - began
            request = self._current_request
            if optimizer and request.fitter and not request.callbacks:
                scoring.add_schedules(history, model.optimizer, self._epochs(hp))
            settings = self._settings(hp)
            run = scoring.record(
                self.books.objective, settings, seed, history, request.inputs, optimizer
            )
            key = self._key(hp, seed, fingerprint)  # `HyperModel.fit` may have declared more.
            if seed == self.seed and run.status == results.COMPLETED:
                Snapshot.take(model.weights).save(self._weights(key))
                if not was_built:
                    config = keras.saving.serialize_keras_object(model.get_build_config())
                    results.write_document(
                        self._weights(key).with_suffix(".json"), {"build": config}
                    )
            results.write_run(results.run_path(self.folder, key), run)
        return key, self._read(key)

    def _build(self, hp: keras_tuner.HyperParameters, seed: int) -> keras.Model:
        hooks.restart_names()
        self._set_seed(seed)
        model = self._build_hypermodel(hp)
        if not isinstance(model, keras.Model):
            raise UsageError(f"`build` must return a compiled Keras model; got {model!r}.")
        if self.max_model_size and maybe_compute_model_size(model) > self.max_model_size:
            raise keras_tuner.errors.FailedTrialError(f"Over max_model_size={self.max_model_size}.")
        return model

    def _train(
        self, trial: Trial, model: keras.Model, fingerprint: Fingerprint, seed: int
    ) -> tuple[keras.Model, History]:
        request, hp = self._current_request, trial.hyperparameters
        callbacks = self._deepcopy_callbacks(request.callbacks)
        if any(isinstance(callback, keras.callbacks.TensorBoard) for callback in callbacks):
            self._configure_tensorboard_dir(callbacks, trial, seed - self.seed)
        if any(
            getattr(type(self), hook) is not getattr(keras_tuner.Tuner, hook) for hook in _HOOKS
        ):
            callbacks.append(TunerCallback(self, trial))
        if request.fitter:
            if not model.compiled:
                raise UsageError("`build` must compile the model that it returns.")
            frozen = hp.copy()
            return request.fitter.fit(
                lambda: self._build(frozen, seed),
                model,
                fingerprint,
                self._epochs(hp),
                seed,
                callbacks,
            )
        keywords = request.keywords | (
            {"epochs": self._epochs(hp)} if "tuner/epochs" in hp.values else {}
        )

        def fit(callbacks: list[keras.callbacks.Callback]) -> Any:
            returned = self.hypermodel.fit(
                hp, model, *request.positional, **keywords, callbacks=callbacks
            )
            plain = not isinstance(returned, dict | keras.callbacks.History | None)
            return {self.books.objective.name: returned} if plain else returned

        return model, fitting.fit_with_keras(fit, model, callbacks)

    @property
    def _current_request(self) -> _Request:
        if self._request is None:
            raise UsageError("Trials run inside `search`.")
        return self._request

    def _epochs(self, hp: keras_tuner.HyperParameters) -> int:
        """Under Hyperband, the whole budget: a promoted trial starts anew, for a complete decay."""
        return int(hp.values.get("tuner/epochs", self._current_request.epochs))

    def _settings(self, hp: keras_tuner.HyperParameters) -> dict[str, Any]:
        values = {name: value for name, value in hp.values.items() if not name.startswith("tuner/")}
        return {"epochs": self._epochs(hp), **values}

    def _key(self, hp: keras_tuner.HyperParameters, seed: int, fingerprint: Fingerprint) -> str:
        return storage.digest(
            [
                self._settings(hp),
                self._epochs(hp),
                seed,
                self._current_request.inputs,
                fingerprint.stable,
            ]
        )

    def _keys_of(self, trial: Trial) -> list[str]:
        if trial.trial_id not in self.books.runs:
            raise UsageError(
                f"Trial {trial.trial_id} has no model here. Ask the chief, not a worker."
            )
        return self.books.runs[trial.trial_id]

    def _read(self, key: str) -> results.Run:
        return results.read_run(results.run_path(self.folder, key))

    def _weights(self, key: str) -> Path:
        return self.folder / "weights" / f"{key}.npz"

    def _publish(self) -> results.Results:
        keys = dict.fromkeys(key for each in self.books.runs.values() for key in each)
        results.write_search(
            self.folder, self.project_name, self._current_request.inputs, list(keys)
        )
        found = results.read(self.folder)
        results.Table(self.folder, (run.settings for run in found.runs)).write(found.runs)
        return found

    def _report(self, trial: Trial) -> None:
        if trial.status == TrialStatus.COMPLETED:
            if self.role == "chief":
                self._check_worker(trial)
            finite = math.isfinite(trial.score)
            outcome = f"{self.books.objective.name} {trial.score:.5g}" if finite else "diverged"
        else:
            outcome = "raised an error"
        if self._verbose:
            values = display.pairs(self._settings(trial.hyperparameters))
            display.say(f"Trial {trial.trial_id} ({values}): {outcome}")

    def _check_worker(self, trial: Trial) -> None:
        key = self.books.runs[trial.trial_id][0]
        if not results.run_path(self.folder, key).exists():
            raise UsageError(
                f"A worker's result is not in {self.folder}: all must share that folder."
            )
        if self._read(key).inputs != self._current_request.inputs:
            raise UsageError("A worker's data or arguments differ from the chief's.")

    def _summarise(self, found: results.Results) -> None:
        ranked = found.configurations()
        if not ranked or ranked[0].diverged:
            display.say("Every trial diverged. Try lower learning rates.")
            return
        score = display.scores({self.books.objective.name: ranked[0].mean("validation")})
        display.say(f"Best: {score} ({display.pairs(ranked[0].settings)}). Results: {self.folder}")
        for warning in winners.edge_warnings(ranked):
            display.say(warning)
