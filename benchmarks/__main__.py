"""Prints tables of ratios: a baseline's time over ours, with ours in brackets.

python -m benchmarks [SECTIONS...] [--backend NAME]... [--data-dir DIR]
"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.shapes import SHAPES
from benchmarks.timing import Ratio, in_new_process, print_ratios

BACKENDS = ("tensorflow", "jax", "torch")
ON_EACH_BACKEND = ("update", "optimizers", "matrix", "fit")
ON_TENSORFLOW = ("distribute", "zoo")
SECTIONS = (*ON_EACH_BACKEND, *ON_TENSORFLOW, "search", "startup", "scaling")


def main(
    sections: Annotated[list[str] | None, typer.Argument(help=", ".join(SECTIONS))] = None,
    backend: Annotated[list[str] | None, typer.Option(help="By default, all three.")] = None,
    shapes: Annotated[list[str] | None, typer.Option(help=f"update: {', '.join(SHAPES)}")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="zoo, search: as for `train`.")] = None,
) -> None:
    for given, known in ((sections, SECTIONS), (backend, BACKENDS), (shapes, SHAPES)):
        if unknown := set(given or ()).difference(known):
            raise typer.BadParameter(f"{unknown.pop()} is none of {', '.join(known)}.")
    backends, ratios = backend or list(BACKENDS), list[Ratio]()
    cases: dict[str, list[tuple[Any, ...]]] = {"zoo": [(data_dir,)], "search": [(data_dir,)]}
    cases["update"] = [(name,) for name in shapes or SHAPES]
    try:
        for section in sections or SECTIONS:
            chosen = backends if section in ON_EACH_BACKEND else backends[:1]
            if section in ON_TENSORFLOW:
                chosen = [name for name in backends if name == "tensorflow"]
            for name in chosen:
                for case in cases.get(section, [()]):
                    function = f"benchmarks.{section}:compare"
                    for ratio in in_new_process(function, *case, KERAS_BACKEND=name):
                        print(*ratio[:3], ratio, sep="; ", file=sys.stderr)
                        ratios.append(ratio)
    finally:  # An error half an hour in leaves what was measured.
        print_ratios(ratios)


if __name__ == "__main__":
    typer.run(main)
