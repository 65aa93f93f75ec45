"""One sitting on a GPU: a VAE run, the update and search benchmarks, and the conformance suite.

Each stage has a process and a time limit of its own, and adds its results to one JSON-lines file
as they come, so a stage that hangs or crashes loses nothing else. Nothing is downloaded.
"""

import collections
import contextlib
import gzip
import importlib.util
import json
import multiprocessing
import os
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import typer

from benchmarks.timing import Ratio, print_ratios, print_table

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)

ROOT = Path(__file__).parents[1]
SHAPES = ("resnet56", "lstm", "transformer")
VAE_EPOCHS = 5
TEST_PROCESSES = 12  # Each takes its own share of the card's memory.
DONE, FAILED, CUT_OFF = "done", "failed", "out of time"


@dataclass(frozen=True)
class Sitting:
    out: Path
    scratch: Path
    data_dir: Path | None
    rehearsal: bool

    def write(self, kind: str, **fields: Any) -> None:
        with self.out.open("a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def data(self) -> Path:
        """The user's folder, or one with scikit-learn's digits in the files of MNIST."""
        folder = self.data_dir or self.scratch / "digits"
        if not folder.exists():
            _write_digits(folder)
        return folder


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    folder.mkdir()
    # Fewer test images than MNIST has, or the zoo would hold them to its checksum.
    for split, count in (("train", 60_000), ("t10k", 5_000)):
        for name, values in (("images-idx3", images), ("labels-idx1", digits.target)):
            array = np.resize(values.astype("uint8"), (count, *values.shape[1:]))
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes(), compresslevel=1)
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(content)


def device(sitting: Sitting) -> None:
    from tuning.loop.devices import environment

    found = environment()
    sitting.write("device", **found, rehearsal=sitting.rehearsal, real_data=bool(sitting.data_dir))
    if not (found["accelerators"] or sitting.rehearsal):
        sys.exit(f"Keras on {found['backend']} finds no GPU. To try a CPU, pass --rehearse.")
    needed = ["xdist", "keras_tuner", "sklearn", *["optax"] * (found["backend"] == "jax")]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"Cannot import {', '.join(missing)}. docs/gpu.md says what to install.")


def vae(sitting: Sitting) -> None:
    from tuning import results
    from tuning.cli import train

    epochs, limit = (2, 1000) if sitting.rehearsal else (VAE_EPOCHS, None)
    settings = {"problem": "mnist-vae", "optimizer": "demon-adam", "epochs": epochs}
    options = train.Options(data_dir=sitting.data(), limit=limit)
    done = train.train(settings, sitting.scratch / "vae", options)
    if done.status != results.COMPLETED:
        sys.exit("The VAE diverged.")
    sitting.write("vae", test=done.test, steps=done.steps, epoch_seconds=done.epoch_seconds)


def update(sitting: Sitting) -> None:
    from benchmarks.update import compare

    for name in ("small",) if sitting.rehearsal else SHAPES:
        for ratio in compare(name):
            sitting.write("ratio", **ratio._asdict())


def search(sitting: Sitting) -> None:
    from benchmarks.search import script, short

    sitting.write("ratio", **script("arrays", sitting.data())._asdict())
    sitting.write("ratio", **short()._asdict())


class _Recorder:
    """A pytest plugin, since pytest's own reports are written only if it reaches its end."""

    def __init__(self, sitting: Sitting) -> None:
        self.sitting = sitting

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.sitting.write("collected", tests=len(ids))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            error = report.longreprtext[-2000:] if report.failed else None
            self.sitting.write("test", name=report.nodeid, outcome=report.outcome, error=error)


def conformance(sitting: Sitting) -> None:
    """tests/conftest.py turns TF32 off, for this stage alone."""
    import pytest

    # The rules' numbers come first, in case time runs out.
    files = (ROOT / "tests/keras_demon/conformance").glob("test_*.py")
    ordered = sorted(files, key=lambda path: (path.stem != "test_updates", path))
    chosen = ["-k", "sgdm"] if sitting.rehearsal else ["-m", "ci or not slow"]
    # Compiling is most of the time, and is the CPU's work.
    options = ["-q", "--tb=short", "-n", "logical", f"--maxprocesses={TEST_PROCESSES}"]
    sys.exit(pytest.main([*options, *chosen, *map(str, ordered)], [_Recorder(sitting)]))


class Stage(NamedTuple):
    work: Callable[[Sitting], None]
    seconds: int


STAGES = {
    "device": Stage(device, 40),
    "vae": Stage(vae, 60),
    "update": Stage(update, 100),
    "search": Stage(search, 190),
    "conformance": Stage(conformance, 180),
}
SECONDS = sum(stage.seconds for stage in STAGES.values())


def attempt(work: Callable[[Sitting], None], sitting: Sitting, seconds: float) -> str:
    process = multiprocessing.get_context("spawn").Process(target=work, args=(sitting,))
    process.start()
    try:
        process.join(seconds)
        return {None: CUT_OFF, 0: DONE}.get(process.exitcode, FAILED)
    finally:
        if process.is_alive():  # Its children would keep their share of the card.
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.join()


@app.command()
def run(
    stages: Annotated[list[str] | None, typer.Argument(help=", ".join(STAGES))] = None,
    out: Annotated[Path | None, typer.Option(help="A new file. Default: one under runs/.")] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(exists=True, help="With mnist and fashion_mnist. Default: stand-in digits."),
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, help="For all stages together.")] = SECONDS,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Less work, on the CPU.")] = False,
) -> None:
    """Run the stages on $KERAS_BACKEND. Time that one leaves over goes to the next."""
    if unknown := set(stages or ()).difference(STAGES):
        raise typer.BadParameter(f"{unknown.pop()} is none of {', '.join(STAGES)}.")
    out = out or Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S.jsonl"))
    if out.exists():
        raise typer.BadParameter(f"{out} exists. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch()
    chosen = {name: STAGES[name] for name in STAGES if name in ("device", *(stages or STAGES))}
    scale = seconds / sum(stage.seconds for stage in chosen.values())
    deadline, outcomes = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        sitting = Sitting(out, Path(scratch), data_dir, rehearse)
        os.environ.update(_variables(sitting))
        for name, stage in chosen.items():
            began, deadline = time.monotonic(), deadline + scale * stage.seconds
            print(f"Stage {name}: at most {deadline - began:.0f} seconds.", flush=True)
            outcomes.append(attempt(stage.work, sitting, deadline - began))
            sitting.write("stage", name=name, outcome=outcomes[-1], took=time.monotonic() - began)
            if outcomes[0] != DONE:
                break
    table([out])
    print(f"Results: {out}")
    # A stage that is cut off has not failed, unless a test in it had by then.
    failed = FAILED in outcomes or any(x["outcome"] == FAILED for x in _read(out)["test"])
    raise typer.Exit(int(failed or outcomes[0] != DONE))


def _variables(sitting: Sitting) -> dict[str, str]:
    # Some tests start processes, which share the card.
    variables = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables["KERAS_DEMON_CACHE"] = str(sitting.scratch / "cache")
    if sitting.rehearsal:
        variables |= {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
    return variables


def _read(path: Path) -> dict[str, list[dict[str, Any]]]:
    records = collections.defaultdict(list)
    for line in path.read_text().splitlines():
        record = json.loads(line)
        records[record.pop("kind")].append(record)
    return records


@app.command()
def table(files: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)]) -> None:
    """Print the tables of docs/gpu.md from result files."""
    for records in map(_read, files):
        notes = {"vae": _of_vae(records), "conformance": _of_tests(records)}
        rows = [
            (x["name"], x["outcome"], round(x["took"]), notes.get(x["name"], ""))
            for x in records["stage"]
        ]
        print_table(_title(records), ("Stage", "Outcome", "Seconds", "Result"), rows)
        print_ratios(Ratio(**fields) for fields in records["ratio"])
        for test in records["test"]:
            if test["outcome"] == FAILED:
                print(f"- Failed: `{test['name']}`")


def _title(records: dict[str, list[dict[str, Any]]]) -> str:
    if not records["device"]:
        return "Keras did not start"
    (found,) = records["device"]
    where = ", ".join(found["accelerators"]) or "No GPU"
    versions = f"Keras {found['keras']}, {found['backend']} {found[found['backend']]}"
    return f"{where}{' (a rehearsal)' * found['rehearsal']}: {versions}"


def _of_vae(records: dict[str, list[dict[str, Any]]]) -> str:
    if not records["vae"]:
        return ""
    (done,), data = records["vae"], "MNIST" if records["device"][0]["real_data"] else "stand-in"
    first, *later = np.diff(done["epoch_seconds"], prepend=0)
    return (
        f"Test loss {done['test']:.1f} on {data} digits after {done['steps']} steps; "
        f"{first:.1f} s for the first epoch, {statistics.median(later):.2f} s for a later one"
    )


def _of_tests(records: dict[str, list[dict[str, Any]]]) -> str:
    # A test that passes and then fails in its teardown has two records.
    outcomes = {test["name"]: test["outcome"] for test in records["test"]}
    counts = collections.Counter(outcomes.values())
    collected = max((x["tests"] for x in records["collected"]), default=0)  # By each process.
    counts["not reached"] = collected - len(outcomes)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


if __name__ == "__main__":
    app()
