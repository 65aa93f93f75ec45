import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import keras_tuner
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras_tuner.src.distribute.oracle_client import OracleClient

from tuning.oracles import cluster
from tuning.oracles import journal as oracles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")


def started(oracle, declare, journal=None):
    hp = keras_tuner.HyperParameters()
    declare(hp)
    oracle.update_space(hp)
    oracle = oracles.mend(oracle)
    oracle.begin()
    if journal:
        oracle.read_journal(journal, lambda header: True)
        oracle.start_journal(journal, {})
    return oracle


def drive(oracle, score, count=10**6):
    """Run trials, and return the values that each ended with."""
    seen = []
    while len(seen) < count and (trial := oracle.create_trial("me")).status == "RUNNING":
        oracle.update_trial(trial.trial_id, {"loss": score(trial.hyperparameters)})
        trial.status = "COMPLETED"
        oracle.end_trial(trial)
        seen.append(dict(trial.hyperparameters.values))
    return seen


def conditional(hp):
    total = hp.Choice("rate", [1, 2, 3], default=2)
    if hp.Choice("kind", ["plain", "deep"]) == "deep":
        with hp.conditional_scope("kind", ["deep"]):
            total += hp.Int("layers", 1, 2)
    return total


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(share=st.floats(0, 1))
def test_a_grid_resumes_from_a_journal_cut_anywhere(tmp_path_factory, share):
    journal = tmp_path_factory.mktemp("oracle") / "journal"
    drive(started(keras_tuner.oracles.GridSearchOracle("loss"), conditional, journal), conditional)
    journal.write_bytes(journal.read_bytes()[: int(share * journal.stat().st_size)])
    finished = sum('"COMPLETED"' in line for line in journal.read_text().split("\n")[:-1])
    oracle = started(keras_tuner.oracles.GridSearchOracle("loss"), conditional, journal)
    assert len(drive(oracle, conditional)) == 9 - finished
    tried = [trial.hyperparameters.values for trial in oracle.trials.values()]
    assert {(each["rate"], each.get("layers")) for each in tried} == set(
        itertools.product([1, 2, 3], [None, 1, 2])
    )


@pytest.mark.parametrize("stop", [1, 7, 12])
def test_hyperband_resumes_as_if_unbroken(tmp_path, stop):
    def score(hp):
        return hp.Float("x", 0, 1)

    def oracle(journal=None):
        return started(keras_tuner.oracles.HyperbandOracle("loss", 9, seed=3), score, journal)

    broken = drive(oracle(tmp_path / "journal"), score, stop)
    assert broken + drive(oracle(tmp_path / "journal"), score) == drive(oracle(), score)


def test_the_bayesian_oracle_takes_divergence_for_the_worst_score():
    def score(hp):
        return math.inf if hp.Float("x", 0, 1) > 0.5 else 5 + hp["x"]

    oracle = started(keras_tuner.oracles.BayesianOptimizationOracle("loss", 8, 8, seed=1), score)
    drive(oracle, score)
    x, y = oracle._vectorize_trials()
    assert set(y[x[:, 0] > 0.5]) == {y[x[:, 0] <= 0.5].max()}


def test_what_a_trial_writes_does_not_grow(tmp_path):
    def score(hp):
        return hp.Int("x", 1000, 1499)

    assert len(drive(started(oracles.GridOracle("loss"), score, tmp_path / "log"), score)) == 500
    lines = (tmp_path / "log").read_text().splitlines()[1:]
    assert len(lines) == 1500
    assert len(lines[-1]) <= len(lines[2]) + 2


def test_an_error_in_the_oracle_ends_the_chief(monkeypatch, free_port):
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
    monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(free_port()))
    monkeypatch.setenv("KERASTUNER_TUNER_ID", "worker")
    oracle = started(oracles.GridOracle("loss"), conditional)
    with ThreadPoolExecutor(1) as thread:
        chief = thread.submit(cluster.serve, oracle)
        worker = OracleClient(oracle)
        worker.update_trial("from before a restart", {"loss": 1.0})
        trial = worker.create_trial("worker")
        assert not chief.done()
        with pytest.raises(grpc.RpcError):
            worker.update_trial(trial.trial_id, {"not the objective": 1.0})
        assert "Objective value missing" in str(chief.exception(timeout=60))
