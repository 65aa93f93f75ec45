import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tuning import cli

TOY = Path(__file__).with_name("toy.py")


@pytest.fixture(scope="session")
def toy():
    return SimpleNamespace(**{x: f"{TOY}:{x}" for x in ("noisy", "plain", "own_step", "compiled")})


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `keras-demon` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["keras-demon", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code, out=out, err=err)

    return run


@pytest.fixture
def spawn():
    """Starts Python in a process of its own, which does not outlive the test."""
    started = []

    def start(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            cwd=TOY.parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def free_port():
    def find():
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            return listener.getsockname()[1]

    return find


@pytest.fixture
def grid_file(tmp_path, toy):
    def write(text, problem=toy.noisy):
        path = tmp_path / "grid.toml"
        path.write_text(f"problem = '{problem}'\n{text}")
        return path

    return write


@pytest.fixture
def make(tmp_path):
    """Makes Tuners that share one folder, unless given another `project_name`."""
    import tuning

    def tuner(build, *arguments, kind=tuning.Tuner, **keywords):
        return kind(build, *arguments, **{"directory": tmp_path, "project_name": "p"} | keywords)

    return tuner


@pytest.fixture
def trained(monkeypatch):
    """Each `Fit` that trained, with the `steps_taken` in it and none of a snapshot's."""
    from tuning.engine.fit import Fit
    from tuning.loop import feeds

    fits, run = [], Fit.run

    def spy(fit, *arguments):
        fits.append(fit)
        fit.steps_taken = 0
        return run(fit, *arguments)

    def counting(advance):
        def count(feed, *arguments):
            done, logs = advance(feed, *arguments)
            if fits and feed is fits[-1].loop.train:
                fits[-1].steps_taken += done
            return done, logs

        return count

    monkeypatch.setattr(Fit, "run", spy)
    for kind in (feeds.Arrays, feeds.Stream):
        monkeypatch.setattr(kind, "advance", counting(kind.advance))
    return fits


@pytest.fixture
def compiled(monkeypatch):
    """The model that each program was compiled for."""
    from tuning.loop.programs import Programs

    models, add = [], Programs.add
    monkeypatch.setattr(Programs, "add", lambda *a: [models.append(a[3]), add(*a)])
    return models


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(n)` presses Ctrl-C once, as the nth epoch from now ends, after its checkpoint."""
    from tuning.engine import fit, folders

    monkeypatch.setattr(folders, "CHECKPOINT_SECONDS", 0)
    left, end = [0], fit._Keeper.on_epoch_end

    def count_down(*arguments):
        end(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(fit._Keeper, "on_epoch_end", count_down)
    return lambda epochs: left.__setitem__(0, epochs)
