"""keras-tuner's chief and workers, over its own protocol, with workers that may die.

A worker asks after its trial every few seconds. The trial of one that has been silent for a lease
goes to another. The protocol has no authentication, so the default address is loopback.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.src import protos
from keras_tuner.src.distribute import oracle_chief, utils

from tuning import display
from tuning.errors import UsageError
from tuning.oracles.journal import Journal

POLL_SECONDS = 0.25
CONNECT_SECONDS = 600
# A trial brings the keys of its runs back from a worker under this hyperparameter.
RUNS = "tuner/runs"


def role() -> str:
    """From keras-tuner's environment variables: "alone", "chief" or "worker"."""
    if "KERASTUNER_ORACLE_PORT" in os.environ:
        os.environ.setdefault("KERASTUNER_ORACLE_IP", "127.0.0.1")
    try:
        if not utils.has_chief_oracle():
            return "alone"
    except RuntimeError as error:
        raise UsageError(str(error)) from None
    return "chief" if utils.is_chief_oracle() else "worker"


def address() -> str:
    return f"{os.environ['KERASTUNER_ORACLE_IP']}:{os.environ['KERASTUNER_ORACLE_PORT']}"


def _lease_seconds() -> float:
    return float(os.environ.get("KERAS_DEMON_LEASE_SECONDS", 60))


class _Servicer(oracle_chief.OracleServicer):
    """All its methods run on one thread."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.oracle)
        self._journal = journal
        self.stop_triggered: bool = False
        self.heard: dict[str, float] = {}
        self.error: Exception | None = None

    def CreateTrial(self, request: Any, context: Any) -> Any:
        self.heard[request.tuner_id] = time.monotonic()
        trial = self._or_stop(self._journal.create_trial, request.tuner_id)
        if trial.status == TrialStatus.STOPPED and self.oracle.ongoing_trials:
            # Nobody leaves while a trial is running: its worker may yet die.
            self.oracle.tuner_ids.add(request.tuner_id)
            trial.status = TrialStatus.IDLE
        self.stop_triggered |= trial.status == TrialStatus.STOPPED
        return protos.get_service().CreateTrialResponse(trial=trial.to_proto())

    def UpdateTrial(self, request: Any, context: Any) -> Any:
        if request.trial_id not in self.oracle.trials:  # Handed out before this chief restarted.
            return protos.get_service().UpdateTrialResponse()
        return self._or_stop(super().UpdateTrial, request, context)

    def EndTrial(self, request: Any, context: Any) -> Any:
        self._or_stop(self._end, Trial.from_proto(request.trial))
        return protos.get_service().EndTrialResponse()

    def _end(self, trial: Trial) -> None:
        if self._journal.before_end(trial, trial.hyperparameters.values.pop(RUNS, "").split()):
            self.oracle.end_trial(trial)
            self._journal.after_end(trial.trial_id)

    def GetTrial(self, request: Any, context: Any) -> Any:
        for tuner_id, trial in self.oracle.ongoing_trials.items():
            if trial.trial_id == request.trial_id:
                self.heard[tuner_id] = time.monotonic()
        return super().GetTrial(request, context)

    def _or_stop(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """An error in the oracle ends the chief, with that error, where the stock one stalls."""
        try:
            return method(*arguments)
        except Exception as error:
            self.error = error
            raise

    def is_done(self) -> bool:
        if self.error:
            raise self.error
        for tuner_id, heard in list(self.heard.items()):
            if time.monotonic() - heard > _lease_seconds():
                del self.heard[tuner_id]
                if tuner_id in self.oracle.ongoing_trials:
                    display.say(f"Worker {tuner_id} has gone silent. Its trial goes to another.")
                self._journal.give_up_on(tuner_id)
        return self.stop_triggered and not self.oracle.tuner_ids


def serve(journal: Journal) -> None:
    """Hand out trials until all are done and every live worker knows it."""
    servicer = _Servicer(journal)
    with ThreadPoolExecutor(max_workers=1) as thread:
        server = grpc.server(thread, options=[("grpc.so_reuseport", 0)])
        protos.get_service_grpc().add_OracleServicer_to_server(servicer, server)
        try:
            server.add_insecure_port(address())
        except RuntimeError:
            raise UsageError(f"The chief cannot listen on {address()}. Is it in use?") from None
        server.start()
        display.say(f"Waiting for workers at {address()}.")
        try:
            while not thread.submit(servicer.is_done).result():
                time.sleep(POLL_SECONDS)
        finally:
            server.stop(grace=2).wait()


def await_chief() -> None:
    with grpc.insecure_channel(address()) as channel:
        try:
            grpc.channel_ready_future(channel).result(timeout=CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise UsageError(f"No chief answers at {address()}. It may have finished.") from None


@contextlib.contextmanager
def heartbeat(client: Any, trial_id: str) -> Iterator[None]:
    done = threading.Event()
    request = protos.get_service().GetTrialRequest(trial_id=trial_id)

    def beat() -> None:
        while not done.wait(_lease_seconds() / 10):
            with contextlib.suppress(grpc.RpcError):  # The chief may be restarting.
                client.stub.GetTrial(request, timeout=_lease_seconds())

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
