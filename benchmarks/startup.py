"""How soon the command line answers, and what importing the optimizers adds to Keras."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.timing import Ratio, race

LIMIT = 0.5
COMMANDS = {
    "`--help`": ("--help", 0),
    "`grids`": ("grids", 0),
    "`problems`": ("problems", 0),
    "A mistake in `train`": ("train mnist-vae --optimizer adam --delay 0.5 --out unused", 2),
    "A mistake in `tune`": ("tune padam-mnist --out unused", 2),
}


def python(arguments: list[str], status: int = 0) -> None:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr


def compare() -> Iterator[Ratio]:
    commands = {
        name: partial(python, ["-m", "tuning", *line.split()], status)
        for name, (line, status) in COMMANDS.items()
    }
    for name, timing in race(commands, rounds=5).items():
        yield Ratio("Start-up", name, "against half a second", LIMIT, timing.later)
    imports = {name: partial(python, ["-c", f"import {name}"]) for name in ("keras", "keras_demon")}
    keras, ours = race(imports, rounds=3).values()
    yield Ratio(
        "Start-up", "`import keras_demon`", "against `import keras`", keras.later, ours.later
    )
