"""The search loop, alone or as chief or worker, and the private methods of keras-tuner's tuner."""

import contextlib
import importlib.util
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import keras
import keras_tuner
from keras_tuner import errors
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.engine.tuner import maybe_distribute
from keras_tuner.src.engine import tuner as stock
from keras_tuner.src.engine import tuner_utils

from tuning.errors import UsageError
from tuning.loop import keras_internals
from tuning.oracles import cluster, internals
from tuning.oracles.journal import Journal

_HOOKS = ("on_batch_begin", "on_batch_end", "on_epoch_begin", "on_epoch_end")


class Search(keras_tuner.Tuner):
    """Has `settle` make each trial's runs, and tells the oracle of them."""

    # Errors that say nothing about the one trial, and so end the search.
    fatal: tuple[type[Exception], ...] = (OSError, UsageError, errors.FatalError)

    def __init__(
        self,
        oracle: keras_tuner.Oracle,
        hypermodel: Any = None,
        directory: Any = None,
        project_name: str | None = None,
        **keywords: Any,
    ) -> None:
        self.role = cluster.role()
        self.journal = Journal(oracle)  # On a worker, `self.oracle` is only a client.
        self.folder = Path(directory or ".", project_name or "untitled_project")
        super().__init__(
            oracle, hypermodel, directory=directory, project_name=project_name, **keywords
        )

    def settle(self, trial: Trial, *arguments: Any, **keywords: Any) -> list[str]:
        """Run a trial and report its metrics to the oracle. Returns the keys of its runs."""
        raise NotImplementedError

    def run_trials(self, *arguments: Any, **keywords: Any) -> None:
        try:
            if self.role == "chief":
                cluster.serve(self.journal)
                return
            self.on_search_begin()
            while (trial := self._next_trial()) is not None:
                self.on_trial_begin(trial)
                self._end(trial, self._attempt(trial, *arguments, **keywords))
            self.on_search_end()
        except grpc.RpcError as error:
            raise ConnectionError(
                f"Lost the chief at {cluster.address()}: {error.details()}. No result is lost."
            ) from None
        finally:
            internals.release_lock(self.journal.oracle)

    def _next_trial(self) -> Trial | None:
        source = self.oracle if self.role == "worker" else self.journal
        while True:
            self.pre_create_trial()
            trial = source.create_trial(self.tuner_id)
            if trial.status != TrialStatus.IDLE:
                return None if trial.status == TrialStatus.STOPPED else trial
            time.sleep(cluster.POLL_SECONDS)

    def _attempt(self, trial: Trial, *arguments: Any, **keywords: Any) -> list[str]:
        alive = cluster.heartbeat(self.oracle, trial.trial_id) if self.role == "worker" else None
        try:
            with alive or contextlib.nullcontext():
                runs = self.settle(trial, *arguments, **keywords)
        except self.fatal:
            raise
        except errors.FailedTrialError as error:  # As in keras-tuner, it is not retried.
            trial.status, trial.message = TrialStatus.FAILED, str(error)
        except Exception:
            traceback.print_exc()
            trial.status, trial.message = TrialStatus.INVALID, traceback.format_exc()
        else:
            trial.status = TrialStatus.COMPLETED
            return runs
        return []

    def _end(self, trial: Trial, runs: list[str]) -> None:
        if self.role == "worker":
            trial.hyperparameters.values[cluster.RUNS] = " ".join(runs)
            self.on_trial_end(trial)
        else:
            self.journal.before_end(trial, runs)
            self.on_trial_end(trial)
            self.journal.after_end(trial.trial_id)

    def save(self) -> None:
        """Nothing to do: every run is on disk as soon as it ends."""

    def _get_tuner_fname(self) -> str:
        return ""  # A stock tuner's state in the same folder is none of ours.


class ModelSearch(Search):
    """How keras-tuner builds and fits a model. `on_built` gets each one that `build` returns."""

    on_built: Callable[[keras.Model], None] = staticmethod(lambda model: None)

    def build_model(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        return self._try_build(hp)

    def build_and_fit(self, trial: Trial, *arguments: Any, **keywords: Any) -> Any:
        return self._build_and_fit_model(trial, *arguments, **keywords)

    @property
    def has_own_fit(self) -> bool:
        return (
            getattr(self.hypermodel.fit, "__func__", None) is not keras_tuner.HyperModel.fit
            or type(self)._build_and_fit_model is not ModelSearch._build_and_fit_model
        )

    def callbacks_for(self, trial: Trial, given: Any, execution: int) -> list[Any]:
        """Copies, with a TensorBoard folder of their own, and any hooks of a subclass."""
        callbacks: list[Any] = self._deepcopy_callbacks(keras.tree.flatten(given or []))
        for board in [x for x in callbacks if isinstance(x, keras.callbacks.TensorBoard)]:
            board.log_dir = self._get_tensorboard_dir(board.log_dir, trial.trial_id, execution)
            callbacks += _hyperparameter_logs(board.log_dir, trial)
        relay = tuner_utils.TunerCallback(self, trial)
        for hook in _HOOKS:
            if getattr(type(self), hook) is getattr(keras_tuner.Tuner, hook):
                setattr(relay, hook, getattr(keras.callbacks.Callback, hook).__get__(relay))
        return callbacks + [relay] * any(hook not in vars(relay) for hook in _HOOKS)

    def check_result(self, result: Any, source: str) -> None:
        objective = self.oracle.objective
        is_number = tuple(getattr(result, "shape", [1])) == ()
        if not (is_number or (isinstance(result, dict) and objective.has_value(result))):
            tuner_utils.validate_trial_results(result, objective, source)

    def _build_and_fit_model(self, trial: Trial, *arguments: Any, **keywords: Any) -> Any:
        hp = trial.hyperparameters
        return self.hypermodel.fit(hp, self._try_build(hp), *arguments, **keywords)

    def _try_build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """As the stock method, which would also drop every compiled program."""
        model = self._build_hypermodel(hp)
        if not isinstance(model, keras.Model):
            raise errors.FatalTypeError(
                f"Expected the model-building function to return a Keras model; got {model!r}."
            )
        if (
            self.max_model_size
            and (size := stock.maybe_compute_model_size(model)) > self.max_model_size
        ):
            raise errors.FailedTrialError(
                f"Oversized model: {size} parameters, and max_model_size is {self.max_model_size}."
            )
        self.on_built(model)
        return model

    def _override_compile_args(self, model: keras.Model) -> None:
        """The stock method forgets `compile`'s other arguments, and mangles its metrics."""
        given = {name: getattr(self, name) for name in ("optimizer", "loss", "metrics")}
        given = {name: value for name, value in given.items() if value}
        if given and isinstance(model, keras.Model):
            with maybe_distribute(self.distribution_strategy):
                fresh = keras.tree.map_structure(_copy, given)
                model.compile(**keras_internals.compile_arguments(model) | fresh)


def _copy(argument: Any) -> Any:
    """An optimizer or a metric has state, which no two models may share."""
    has_state = isinstance(argument, keras.optimizers.Optimizer | keras.metrics.Metric)
    return type(argument).from_config(argument.get_config()) if has_state else argument


def _hyperparameter_logs(folder: str, trial: Trial) -> list[Any]:
    """For TensorBoard's HParams page, which only TensorFlow can write."""
    if not importlib.util.find_spec("tensorflow"):
        return []
    from tensorboard.plugins.hparams import api

    values = tuner_utils.convert_hyperparams_to_hparams(trial.hyperparameters, api)
    return [api.KerasCallback(writer=folder, hparams=values, trial_id=trial.trial_id)]
