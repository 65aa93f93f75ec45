"""`scripts/gpu` keeps to its time, and loses nothing when a stage does not."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from typer.testing import CliRunner

from benchmarks import gpu

pytestmark = pytest.mark.backend("torch")  # Any one would do.


def describe(sitting):
    versions = {"keras": "3", "backend": "jax", "jax": "1"}
    sitting.write("device", **versions, accelerators=["Card"], rehearsal=False, real_data=False)


def hang(sitting):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    sitting.write("collected", tests=3, child=child.pid)
    sitting.write("test", name="first", outcome="passed")
    time.sleep(600)


def crash(sitting):
    sitting.write("ratio", table="The update", row="lstm", column="jax", theirs=6.0, ours=2.0)
    os._exit(9)


def fail_a_test(sitting):
    sitting.write("collected", tests=1)
    sitting.write("test", name="only", outcome="passed")
    sitting.write("test", name="only", outcome="failed")


@pytest.fixture
def sit(tmp_path, monkeypatch):
    def run(**stages):
        monkeypatch.setattr(gpu, "STAGES", {k: gpu.Stage(*v) for k, v in stages.items()})
        monkeypatch.setattr(gpu, "_variables", lambda _: {})
        seconds = str(sum(limit for _, limit in stages.values()))
        arguments = ["run", "--out", str(tmp_path / "out.jsonl"), "--seconds", seconds]
        return CliRunner().invoke(gpu.app, arguments, catch_exceptions=False)

    return run


def test_the_limits_fit_ten_minutes():
    assert gpu.SECONDS <= 580


def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path):
    sitting = gpu.Sitting(tmp_path / "out.jsonl", tmp_path, None, False)
    sitting.out.touch()
    for seconds in (2, 10, 50):  # A busy machine is slow to start a process.
        assert gpu.attempt(hang, sitting, seconds) == gpu.CUT_OFF
        if (records := gpu._read(sitting.out))["test"]:
            break
    assert gpu._of_tests(records) == "1 passed, 2 not reached"
    children = [x for x in psutil.process_iter() if x.pid == records["collected"][0]["child"]]
    _, left = psutil.wait_procs(children, timeout=1)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_a_crash_keeps_its_figures_and_the_next_stage_runs(sit, tmp_path):
    done = sit(device=(describe, 60), update=(crash, 60), conformance=(fail_a_test, 60))
    assert done.exit_code == 1
    again = CliRunner().invoke(gpu.app, ["table", str(tmp_path / "out.jsonl")])
    for text in ("Card: Keras 3, jax 1", "3.00 (2 s)", "| 1 failed", "Failed: `only`"):
        assert text in done.output
        assert text in again.output
    assert sit(device=(describe, 60)).exit_code == 2  # It would write over the results.


def test_without_a_device_nothing_else_runs(sit, tmp_path):
    assert sit(device=(crash, 60), conformance=(fail_a_test, 60)).exit_code == 1
    assert [x["name"] for x in gpu._read(tmp_path / "out.jsonl")["stage"]] == ["device"]


@pytest.mark.slow
def test_a_rehearsal_finishes_each_stage(tmp_path):
    out = tmp_path / "out.jsonl"
    command = ["-m", "benchmarks.gpu", "run", "--rehearse", "--seconds", "3000", "--out", out]
    subprocess.run([sys.executable, *command], cwd=gpu.ROOT, check=True)
    lines = map(json.loads, out.read_text().splitlines())
    outcomes = {x["name"]: x["outcome"] for x in lines if x["kind"] == "stage"}
    assert outcomes == dict.fromkeys(gpu.STAGES, gpu.DONE)
