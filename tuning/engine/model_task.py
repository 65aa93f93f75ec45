"""The task of running a user's code: `build` and `fit`, a `HyperModel.fit`, or a `run_trial`."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import keras
import keras_tuner
import numpy as np

import keras_demon
from tuning import results, storage
from tuning.engine import interception, weights
from tuning.engine.callbacks import BestEpoch, is_known
from tuning.engine.evidence import Evidence
from tuning.engine.fit import Fit
from tuning.engine.history import History, digest_weights, numbers
from tuning.engine.trial import Outcome, Stored, Trial
from tuning.engine.user_fit import UserFits
from tuning.errors import UsageError, unknown
from tuning.loop import keras_internals, randomness
from tuning.loop.epochs import Loop
from tuning.loop.stock import StockLoop


@dataclasses.dataclass(kw_only=True)
class ModelTask:
    """One run of one trial.

    Attributes:
        code: Returns what keras-tuner's `run_trial` may: a number, a dict, a History, or a list.
        current_settings: The hyperparameters so far.
        inputs: A digest of the search's arguments, for code that never calls `fit`.
        is_plain: The code only builds a model and returns its `fit`.
        keeps_weights: Even if no replay would need them.
        share: Of each fit's length, for a short run.
        test_data: Scored once, at the end.
        details: More fields of the `Run`.
        inner_runs: Those that the code asked the executor for.
    """

    code: Callable[["ModelTask"], Any]
    current_settings: Callable[[], dict[str, Any]]
    objective: keras_tuner.Objective
    fits: UserFits
    inputs: str
    is_plain: bool = False
    keeps_weights: bool = True
    share: float = 1.0
    test_data: Any = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    inner_runs: list[Stored] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.metric, self.maximize = self.objective.name, self.objective.direction == "max"
        self._begin()

    def _begin(self) -> None:
        self.best_epoch = BestEpoch(self.objective)
        self._built: keras.Model = None
        self._fit: Fit | None = None
        self._history: History | None = None
        self._tester: Loop | StockLoop | None = None
        self._weights_after_fit = ""
        self.inner_runs.clear()

    def settings(self, trial: Trial) -> dict[str, Any]:
        return self.current_settings()

    def key(self, trial: Trial, evidence: Evidence | None) -> str:
        known = evidence.facts if evidence else [self.inputs, [x.key for x in self.inner_runs]]
        run = [self.current_settings(), trial.seed, trial.fold, str(self.objective), self.share]
        return storage.digest([run, known])

    def built(self, model: keras.Model) -> None:
        """Call this with what `build` returned."""
        self._built = model
        self.is_plain &= type(model).fit is keras.Model.fit
        for optimizer in keras_demon.optimizers_of(model):
            optimizer.forget_horizon()  # Each trial's own length is its horizon.

    @property
    def has_fitted(self) -> bool:
        return self._fit is not None

    def perform(self, trial: Trial, train: Callable[[Fit], History]) -> Outcome | None:
        self._begin()
        keras_internals.restart_names()
        randomness.set_seed(trial.seed)
        try:
            with interception.intercepting(functools.partial(self._on_fit, trial, train)):
                returned = self.code(self)
        except Exception:
            if not self._diverged:  # Else the code has choked on a model full of NaN.
                raise
            returned = None
        changed = self._weights_changed()
        scores = {} if self._diverged else self._scores(returned)
        if (
            not self._diverged
            and not self.objective.has_value(scores)
            and self.metric not in scores
        ):
            raise unknown("objective", self.metric, scores)
        score = self._score(scores)
        if self.inner_runs and not self._fit:
            return self._beside_inner_runs(score, scores)
        if returned is not self._history:
            changed |= self._return_to_best_epoch(score)
        return self._outcome(score, scores, returned is self._history, changed)

    def _on_fit(
        self,
        trial: Trial,
        train: Callable[[Fit], History],
        model: keras.Model,
        given: dict[str, Any],
    ) -> History:
        self.fits.programs.note_garbage(model)
        fit = self.fits.prepare(model, given, trial.seed, self.is_plain, self.share)
        may_log = fit.loop.validation or not self.is_plain or not all(map(is_known, fit.callbacks))
        if self.metric.startswith("val_") and not may_log:
            raise UsageError(f"{self.metric} needs validation_data, validation_split or folds.")
        if not self.is_plain and self.best_epoch not in fit.callbacks:
            fit.callbacks.append(self.best_epoch)
        if self.test_data is not None and fit.evidence:
            self._tester = self.fits.evaluator(model, self.test_data, given)
            digest = self.fits.digest_of(self._tester.train)
            fit.evidence.add("test data", digest, "the test data")
        self._fit = fit
        self._history = train(fit)
        self._weights_after_fit = "" if self.is_plain else digest_weights(model)
        return self._history

    @property
    def _diverged(self) -> bool:
        return bool(self._fit and self._fit.progress.diverged)

    def _weights_changed(self) -> bool:
        after = self._weights_after_fit
        return bool(self._fit and after and digest_weights(self._fit.model) != after)

    def _scores(self, returned: Any) -> dict[str, float]:
        if isinstance(returned, list):
            each = list(map(self._scores, returned))
            names = [name for name in each[0] if all(name in scores for scores in each)]
            return {name: statistics.fmean(scores[name] for scores in each) for name in names}
        if self._fit and self._history and (returned is None or returned is self._history):
            return self._fit.scores() if self._weights_changed() else self._history.scores
        if isinstance(returned, History):
            return returned.scores or {self.metric: math.nan}
        if isinstance(returned, keras.callbacks.History):
            return numbers({name: curve[-1] for name, curve in returned.history.items()})
        return numbers(returned if isinstance(returned, dict) else {self.metric: returned})

    def _score(self, scores: dict[str, float]) -> float:
        if self.metric in scores or not scores:
            return scores.get(self.metric, math.nan)
        return float(self.objective.get_value(scores))

    def _return_to_best_epoch(self, score: float) -> bool:
        """Code that reports its best epoch's score gets that epoch's weights."""
        keeper = self.best_epoch
        last = self._score(keeper.progress.last) if keeper.best_weights else score
        if not math.isclose(score, keeper.best, rel_tol=1e-6) or last == keeper.best:
            return False
        keeper.model.set_weights(keeper.best_weights)
        return True

    def _beside_inner_runs(self, score: float, scores: dict[str, float]) -> Outcome | None:
        """A `run_trial` that calls the Tuner's needs a run of its own only for another score."""
        runs = [stored.run for stored in self.inner_runs]
        mean = results.Configuration(runs).mean("validation")
        if mean is None or math.isclose(score, mean, rel_tol=1e-9):
            return None
        kept = {name: getattr(runs[0], name) for name in ("curves", "optimizer", "weights")}
        details = kept | {"scores": scores, "holdout": True, "shortened": self.share < 1}
        facts = {"runs": " ".join(stored.key for stored in self.inner_runs)}
        return Outcome(validation=score, evidence=Evidence(facts), details=details)

    def _outcome(
        self, score: float, scores: dict[str, float], returned_history: bool, changed: bool
    ) -> Outcome:
        fit, model = self._fit, self._model()
        found = Evidence({"returned": "history" if returned_history else "figures"} if fit else {})
        if fit is None:
            found.unchecked.append("the trial's own code")
        elif changed or not (math.isfinite(score) or self._diverged or self.is_plain):
            found.unchecked.append("what the trial does after fit")
        curves = (fit.progress if fit else self.best_epoch.progress).curves
        named = {"validation": self.metric, "train": self.metric.removeprefix("val_")}
        details = {
            "curves": curves | {name: curves.get(own, []) for name, own in named.items()},
            "scores": scores,
            "holdout": True,
            "shortened": self.share < 1,
            **self.details,
        }
        if fit and fit.optimizer and (ours := keras_demon.optimizers_of(fit.model.optimizer)):
            on_plateau = any(isinstance(x, keras_demon.DemonOnPlateau) for x in fit.callbacks)
            fit.optimizer["config"]["total_steps"] = None if on_plateau else ours[0].total_steps
        keeps = model is not None and (self.keeps_weights or not self.is_plain)
        sample = fit.sample if fit and fit.model is model else _blank_inputs(model)
        save = functools.partial(weights.save, model, sample)
        return Outcome(
            validation=score,
            test=self._test() if math.isfinite(score) else None,
            evidence=found,
            save_weights=save if keeps and math.isfinite(score) else None,
            details=details,
        )

    def _test(self) -> float | None:
        """None for a replay too, whose model need not have its weights."""
        if self._tester is None or self._fit is None or not self._fit.progress.step:
            return None
        logs = numbers(self._tester.evaluate())
        logs |= {f"val_{name}": value for name, value in logs.items()}
        return self._score(logs) if self.objective.has_value(logs) else None

    def _model(self) -> keras.Model | None:
        """What `build` made, unless the code trained another like it in its place."""
        built, fitted = self._built, self._fit.model if self._fit else self.best_epoch.model
        if built is None or fitted is None:
            return fitted if built is None else built
        apart = set(map(id, built.weights)).isdisjoint(map(id, fitted.weights))
        return fitted if apart and type(built) is type(fitted) else built


def _blank_inputs(model: keras.Model | None) -> Any:
    """For a model that `fit` never saw, if it has one input of a known shape."""
    inputs: list[Any] = getattr(model, "inputs", None) or []
    if len(inputs) != 1 or None in inputs[0].shape[1:] or inputs[0].dtype == "string":
        return None
    return np.zeros((1, *inputs[0].shape[1:]), "float32" if "float" in inputs[0].dtype else "int32")
