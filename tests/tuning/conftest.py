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
    return SimpleNamespace(noisy=f"{TOY}:noisy", plain=f"{TOY}:plain")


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
