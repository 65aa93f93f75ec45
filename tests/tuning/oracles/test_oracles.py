import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import keras_tuner
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras_tuner.src.distribute.oracle_client import OracleClient

from tuning.oracles import choice, cluster
from tuning.oracles.grid import GridOracle
from tuning.oracles.journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")


def started(oracle, declare, folder=None):
    hp = keras_tuner.HyperParameters()
    declare(hp)
    oracle.update_space(hp)
    journal = Journal(choice.make(oracle, None, None, 0, {}))
    identity = journal.identity()
    if folder:
        journal.load(folder, identity)
        journal.start(folder, {"search": identity})
    return journal


def drive(journal, score, count=10**6):
    """Run trials, and return the values that each ended with."""
    seen = []
    while len(seen) < count and (trial := journal.create_trial("me")).status == "RUNNING":
        journal.oracle.update_trial(trial.trial_id, {"loss": score(trial.hyperparameters)})
        trial.status = "COMPLETED"
        journal.before_end(trial, [])
        journal.oracle.end_trial(trial)
        journal.after_end(trial.trial_id)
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
    folder = tmp_path_factory.mktemp("oracle")
    path = folder / "oracle.jsonl"
    drive(started(keras_tuner.oracles.GridSearchOracle("loss"), conditional, folder), conditional)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    journal = started(keras_tuner.oracles.GridSearchOracle("loss"), conditional, folder)
    tried = [(each["rate"], each.get("layers")) for each in drive(journal, conditional)]
    assert (len(tried), set(tried)) == (9, set(itertools.product([1, 2, 3], [None, 1, 2])))


def line(hp):
    return hp.Float("x", 0, 1)


def hyperband(folder=None):
    return started(keras_tuner.oracles.HyperbandOracle("loss", 9, seed=3), line, folder)


@pytest.mark.parametrize("stop", [1, 7, 12])
def test_hyperband_resumes_as_if_unbroken(tmp_path, stop):
    drive(hyperband(tmp_path), line, stop)
    assert drive(hyperband(tmp_path), line) == drive(hyperband(), line)


def test_an_oracle_starts_again_if_a_score_comes_back_changed(tmp_path):
    def changed(hp):
        return line(hp) if line(hp) > 0.3 else 9

    drive(hyperband(tmp_path), line)
    fresh = drive(hyperband(), changed)
    used = drive(hyperband(tmp_path), changed)
    assert len(used) > len(fresh)
    assert used[-len(fresh) :] == fresh != drive(hyperband(), line)


def test_the_bayesian_oracle_takes_divergence_for_the_worst_score():
    def score(hp):
        return math.inf if hp.Float("x", 0, 1) > 0.5 else 5 + hp["x"]

    oracle = started(keras_tuner.oracles.BayesianOptimizationOracle("loss", 8, 8, seed=1), score)
    drive(oracle, score)
    x, y = oracle.oracle._vectorize_trials()
    assert set(y[x[:, 0] > 0.5]) == {y[x[:, 0] <= 0.5].max()}


def test_what_a_trial_writes_does_not_grow(tmp_path):
    def score(hp):
        return hp.Int("x", 1000, 1499)

    assert len(drive(started(GridOracle("loss"), score, tmp_path), score)) == 500
    lines = (tmp_path / "oracle.jsonl").read_text().splitlines()[2:]
    assert len(lines) == 1000
    assert len(lines[-1]) <= len(lines[1]) + 2


def test_an_error_in_the_oracle_ends_the_chief(monkeypatch, free_port):
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
    monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(free_port()))
    monkeypatch.setenv("KERASTUNER_TUNER_ID", "worker")
    oracle = started(GridOracle("loss"), conditional)
    with ThreadPoolExecutor(1) as thread:
        chief = thread.submit(cluster.serve, oracle)
        worker = OracleClient(oracle.oracle)
        worker.update_trial("from before a restart", {"loss": 1.0})
        trial = worker.create_trial("worker")
        assert not chief.done()
        with pytest.raises(grpc.RpcError):
            worker.update_trial(trial.trial_id, {"not the objective": 1.0})
        assert "Objective value missing" in str(chief.exception(timeout=60))
