"""What `Tuner` and `tune` share: the search loop, alone or as chief or worker."""

import contextlib
import time
import traceback
from pathlib import Path
from typing import Any

import grpc
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from tuning.errors import UsageError
from tuning.oracles import cluster
from tuning.oracles import journal as oracles


class Search(keras_tuner.Tuner):
    """A subclass's `run_trial` returns the metrics, and names its runs under `oracles.RUNS`."""

    # Errors that say nothing about the one trial, and so end the search.
    fatal: tuple[type[Exception], ...] = (OSError, UsageError, keras_tuner.errors.FatalError)

    def __init__(
        self, oracle: keras_tuner.Oracle, overwrite: bool = False, **keywords: Any
    ) -> None:
        self.role = cluster.role()
        self.books = oracles.mend(oracle)  # On a worker, `self.oracle` is only a client.
        super().__init__(oracle, overwrite=overwrite and self.role != "worker", **keywords)
        self.books.begin()
        self.folder = Path(self.directory, self.project_name)

    def run_trials(self, *arguments: Any, **keywords: Any) -> None:
        try:
            if self.role == "chief":
                cluster.serve(self.books)
                return
            if self.role == "worker":
                cluster.await_chief()
            self.on_search_begin()
            while (trial := self._next_trial()) is not None:
                self.on_trial_begin(trial)
                self._attempt(trial, *arguments, **keywords)
                self.on_trial_end(trial)
            self.on_search_end()
        except grpc.RpcError as error:
            raise ConnectionError(
                f"Lost the chief at {cluster.address()}: {error.details()}. No result is lost."
            ) from None
        finally:
            self.books.release_lock()

    def _next_trial(self) -> Trial | None:
        while True:
            self.pre_create_trial()
            trial = self.oracle.create_trial(self.tuner_id)
            if trial.status != TrialStatus.IDLE:
                return None if trial.status == TrialStatus.STOPPED else trial
            time.sleep(cluster.POLL_SECONDS)

    def _attempt(self, trial: Trial, *arguments: Any, **keywords: Any) -> None:
        worker = self.role == "worker"
        try:
            with (
                cluster.heartbeat(self.oracle, trial.trial_id)
                if worker
                else contextlib.nullcontext()
            ):
                metrics = self.run_trial(trial, *arguments, **keywords)
        except self.fatal:
            raise
        except Exception as error:
            traceback.print_exc()
            # As in keras-tuner, only an invalid trial may be retried.
            final = isinstance(error, keras_tuner.errors.FailedTrialError)
            trial.status = TrialStatus.FAILED if final else TrialStatus.INVALID
            trial.message = traceback.format_exc()
        else:
            self.oracle.update_trial(trial.trial_id, metrics)
            trial.status = TrialStatus.COMPLETED

    def save(self) -> None:
        """Nothing to do: every run is on disk as soon as it ends."""

    def reload(self) -> None:
        """Reached only for a folder that a stock tuner wrote, whose scores mean another thing."""
        raise UsageError(
            f"{self.project_dir} holds a search by another kind of tuner. "
            "Choose another project_name, or pass overwrite=True."
        )
