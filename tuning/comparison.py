"""`compare`: which optimizer for my model?"""

import copy
import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import pandas as pd
from keras_tuner.engine.trial import Trial

import keras_demon
from keras_demon.optimizers.matrix import MatrixOptimizer
from tuning import display, report, results
from tuning.engine import rates
from tuning.engine.model_task import ModelTask
from tuning.errors import UsageError, unknown
from tuning.loop import keras_internals
from tuning.oracles.climb import SHARE
from tuning.oracles.comparison import SEED, ComparisonOracle
from tuning.report import code, standings
from tuning.tuner import Tuner

YOURS, AS_GIVEN = "yours", "yours as given"
DEFAULTS = ("demon-soap", "demon-muon", "demon-adam", "adamw-cosine")

_WEIGHT_DECAY = 0.01  # On AdamW's scale, unless the user's own optimizer is an Adam with one.
_CARRIED_OVER = ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps")
_SET_THE_RATE = (
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
    keras_demon.DecayOnPlateau,
    keras_demon.DemonOnPlateau,
    keras_demon.LogHyperparameters,
)
_FULL_RUNS_TO_TUNE = 3  # About, for the time left.


def compare(
    make_model: Callable[[], keras.Model],
    *data: Any,
    test_data: Any = None,
    objective: Any = "val_loss",
    optimizers: Sequence[str] | Mapping[str, Callable[[float], Any]] | None = None,
    seeds: int = 3,
    directory: str | os.PathLike[str] = "runs/compare",
    overwrite: bool = False,
    resume: bool = False,
    **fit: Any,
) -> "Comparison | None":
    """Tune several optimizers on one model with equal effort, and say which is best.

    The model's own optimizer runs exactly as given, and tuned. Each method's rate is found by the
    same climb, and its winner then runs on the same fresh seeds. A worker returns None.

    Args:
        make_model: Returns a new compiled model.
        *data, **fit: The arguments of `keras.Model.fit`, with validation data.
        test_data: As `validation_data`. It is scored once, and selects nothing.
        optimizers: Names, or a dict from a name to a function of the learning rate.
        seeds: How many fresh ones.
        overwrite, resume: As for `Tuner`.
    """
    if not isinstance(seeds, int) or seeds < 1:
        raise UsageError(f"seeds is how many to run, a whole number from 1; got {seeds!r}.")
    if isinstance(make_model, keras.Model) or not callable(make_model):
        raise UsageError("Pass a function that returns a new compiled model, and not a model.")
    methods = _Methods(make_model, DEFAULTS if optimizers is None else optimizers)
    folder = Path(directory).absolute()
    tuner = _Comparer(
        methods,
        test_data,
        oracle=ComparisonOracle(objective, methods.starting_rates, range(1, seeds + 1)),
        directory=folder.parent,
        project_name=folder.name,
        overwrite=overwrite,
        resume=resume,
    )
    tuner.search(*data, **fit)
    if tuner.role == "worker":
        return None
    found = Comparison(tuner, methods, fit.get("callbacks"))
    if fit.get("verbose", 1):
        display.say(f"\n{found}\n\nReport: {found.report}")
    return found


class Comparison:
    """What `compare` found.

    Attributes:
        table: By method, best first: the mean `validation` and `test` scores over the fresh
            `seeds`, the `trials` and `seconds` that it took in all, and its `verdict`.
        best: The name of the method with the best mean validation score.
        verdict: The outcome, in a sentence.
        code: Python that makes the winning optimizer.
        report: The path of an HTML page with the curves.
    """

    def __init__(self, tuner: "_Comparer", methods: "_Methods", callbacks: Any) -> None:
        self._tuner, self._methods, self._callbacks = tuner, methods, callbacks
        (self._contest,) = standings.contests(tuner.results())
        self._entries = {entry.method.optimizer: entry for entry in self._contest.entries}
        rows = {name: self._row(entry) for name, entry in self._entries.items()}
        self.table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
        self.best, self.verdict = next(iter(rows)), self._contest.sentence()
        self.code = code.line(self._entries[self.best].best.runs[0])
        self.report = report.write(tuner.folder)

    def _row(self, entry: standings.Entry) -> dict[str, Any]:
        runs = [run for each in entry.configurations for run in each.runs]
        means = {split: entry.best.mean(split) for split in ("validation", "test")}
        return {split: math.nan if mean is None else mean for split, mean in means.items()} | {
            "seeds": len(entry.best.runs),
            "trials": sum(not run.fresh_seed for run in runs),
            "seconds": sum(run.seconds for run in runs),
            "verdict": self._contest.verdict(entry),
        }

    def optimizer(self, method: str | None = None) -> keras.optimizers.Optimizer:
        """A fresh one with the best method's winning settings, or another's, horizon included."""
        run = self._run(method)
        optimizer = self._methods.build(run.settings).optimizer
        for ours in keras_demon.optimizers_of(optimizer):
            if total_steps := run.optimizer["config"].get("total_steps"):
                ours.total_steps = total_steps
        return optimizer

    def callbacks(self, method: str | None = None) -> list[keras.callbacks.Callback]:
        """Copies of those that it ran with: any that set the rate serve your optimizer alone."""
        given = copy.deepcopy(keras.tree.flatten(self._callbacks or []))
        return self._methods.callbacks(self._run(method).settings, given)

    def model(self, method: str | None = None) -> keras.Model:
        """The trained model of the best method's first fresh seed, or of another's."""
        return self._tuner.model_of(self._run(method))

    def _run(self, method: str | None) -> results.Run:
        if method not in (None, *self._entries):
            raise unknown("method", method, self._entries)
        best = self._entries[method or self.best].best
        if best.diverged:
            raise UsageError(f"{method or 'Every method'} diverged.")
        return min(best.runs, key=lambda run: run.seed)

    def __repr__(self) -> str:
        table = report.as_text(self._contest.table()).to_string(index=False)
        return f"{self.verdict}\n\n{table}\n\n{self.code}"


class _Methods:
    """Makes the user's model with each method's optimizer."""

    def __init__(self, make_model: Callable[[], keras.Model], optimizers: Any) -> None:
        self._make_model, model = make_model, make_model()
        own = getattr(model, "optimizer", None)
        own = getattr(own, "inner_optimizer", own)
        if not isinstance(own, keras.optimizers.Optimizer):
            raise UsageError(f"make_model must return a compiled model; got {model!r}.")
        self._own_rate = rates.peak(own)
        if not self._own_rate > 0:
            raise UsageError(f"The model's learning rate must be above 0; got {self._own_rate}.")
        config = keras.optimizers.Optimizer.get_config(own) if _is_stock(own) else own.get_config()
        self._shared = {name: config[name] for name in _CARRIED_OVER if config.get(name)}
        is_adam = isinstance(own, keras.optimizers.Adam | keras_demon.Adam)
        decay = config.get("weight_decay") if is_adam else None
        self._decay = decay if isinstance(decay, float) else _WEIGHT_DECAY
        # A decay bears about three times the rate that suits a constant one.
        self._adam_rate = float(f"{3 * self._own_rate:.1g}") if is_adam else 3e-3
        self.makers: dict[str, Callable[[float], Any]] = {}
        self.starting_rates: dict[str, float | None] = {}
        for name in [optimizers] if isinstance(optimizers, str) else optimizers:
            if name in (YOURS, AS_GIVEN):
                raise UsageError(f"{name!r} is the name of the model's own optimizer.")
            named = isinstance(optimizers, Mapping)
            maker, rate = (optimizers[name], 1e-3) if named else self._built_in(name)
            if not callable(maker):
                raise UsageError(f"optimizers[{name!r}] must be a function of the learning rate.")
            self.makers[name], self.starting_rates[name] = maker, rate
        self.starting_rates |= {YOURS: self._own_rate, AS_GIVEN: None}

    def _built_in(self, name: str) -> tuple[Callable[[float], Any], float]:
        """Any optimizer of ours. With `-cosine` after it, its rate warms up and decays."""
        plain = name.removesuffix("-cosine")
        try:
            sample = keras_demon.get(plain)
        except ValueError:
            known = [*keras_demon.names(), "adamw-cosine"]
            raise unknown("optimizer", name, known) from None
        # Demon sums its gradients where Adam averages them.
        scale = 0.1 if plain.startswith("demon") else 1.0
        is_adaptive = hasattr(sample, "epsilon") and sample.momentum_name is not None
        is_adam = any(argument.endswith("beta_2") for argument in sample.argument_names())
        decay: dict[str, Any] = {"weight_decay": self._decay / scale} if is_adam else {}

        def make(rate: float) -> Any:
            schedules = keras_demon.schedules
            source = rate if plain == name else schedules.warmup(rate, then=schedules.Cosine(rate))
            return keras_demon.get(plain, learning_rate=source, **decay, **self._shared)

        start = self._adam_rate * scale * (10 / 3 if isinstance(sample, MatrixOptimizer) else 1)
        return make, float(f"{start:.1g}") if is_adaptive else 0.03

    def build(self, settings: Mapping[str, Any]) -> keras.Model:
        model, method = self._make_model(), settings["method"]
        if method == YOURS:
            rates.scale(model.optimizer, settings["learning_rate"] / self._own_rate)
        elif method != AS_GIVEN:
            optimizer = self.makers[method](settings["learning_rate"])
            model.compile(**keras_internals.compile_arguments(model) | {"optimizer": optimizer})
        return model

    def callbacks(self, settings: Mapping[str, Any], given: list[Any]) -> list[Any]:
        """`given` are copies, which this may change."""
        if settings["method"] in (YOURS, AS_GIVEN):
            factor = settings.get("learning_rate", self._own_rate) / self._own_rate
            return rates.with_scheduler_changed(given, factor)
        for callback in given:
            if isinstance(callback, keras.callbacks.EarlyStopping):
                callback.patience = 10**9  # A decay must run to its end. The best epoch may count.
        return [callback for callback in given if not isinstance(callback, _SET_THE_RATE)]


def _is_stock(optimizer: Any) -> bool:
    return not isinstance(optimizer, keras_demon.Optimizer)


class _Comparer(Tuner):
    def __init__(self, methods: _Methods, test_data: Any, **keywords: Any) -> None:
        self._methods, self._test_data = methods, test_data
        self._began, self._work_done = time.monotonic(), dict.fromkeys(methods.starting_rates, 0.0)
        self._work_timed = 0.0
        super().__init__(lambda hp: hp.values and methods.build(hp.values), **keywords)

    def callbacks_for(self, trial: Trial, given: Any, execution: int) -> list[Any]:
        copies = super().callbacks_for(trial, given, 0)
        return self._methods.callbacks(trial.hyperparameters.values, copies)

    def model_of(self, run: results.Run) -> keras.Model:
        wanted = {"method": run.method, SEED: run.seed}.items()
        trials = self.journal.oracle.trials.values()
        return self.load_model(
            next(x for x in trials if wanted <= x.hyperparameters.values.items())
        )

    def _seeds_of(self, trial: Trial) -> range:
        seed = trial.hyperparameters.values.get(SEED, 0)
        return range(seed, seed + 1)

    def _task(self, trial: Trial, keywords: dict[str, Any], code: Any, **fields: Any) -> ModelTask:
        values = trial.hyperparameters.values
        return dataclasses.replace(
            super()._task(trial, keywords, code, **fields),
            keeps_weights=values.get(SEED) == 1,
            test_data=self._test_data if SEED in values else None,
            details={"method": values["method"], "fresh_seed": SEED in values},
        )

    def _label(self, trial: Trial) -> str:
        values = trial.hyperparameters.values
        parts = [values["method"]]
        parts += [f"rate {values['learning_rate']:g}"] if "learning_rate" in values else []
        parts += (
            ["short"] if SHARE in values else [f"seed {values[SEED]}"] if SEED in values else []
        )
        return ", ".join(parts)

    def _report(self, trial: Trial, confirmed: bool) -> None:
        values, oracle = trial.hyperparameters.values, self.journal.oracle
        self._work_done[values["method"]] += values.get(SHARE, 1)
        self._work_timed += 0 if confirmed else values.get(SHARE, 1)
        left = sum(
            max(len(oracle.seeds) + _FULL_RUNS_TO_TUNE * bool(rate) - self._work_done[method], 0)
            for method, rate in oracle.rates.items()
        )
        pace = (time.monotonic() - self._began) / (self._work_timed or math.inf)
        prefix = f"[about {display.duration(left * pace)} left] " if pace else ""
        self._say(f"{prefix}{self._label(trial)}: {self._outcome(trial, confirmed)}")

    def _summarise(self, found: results.Results) -> None:
        """`compare` does."""
