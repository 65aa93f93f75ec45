"""Keeps TensorFlow's start-up messages off the terminal."""

import logging
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def quieten() -> None:
    """Does nothing for a user who has chosen a level, as to learn why a GPU is not found."""
    if LEVEL not in os.environ:
        os.environ[LEVEL] = "3"  # Having no GPU is logged as an error.
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """A hook, since the first import may come from any command, or from the user's own file."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    """TensorFlow's libraries write to the descriptor as they load, before they read the level."""

    def exec_module(self, module: ModuleType) -> None:
        print("Loading TensorFlow.", file=sys.stderr, flush=True)
        with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as terminal:
            os.dup2(held.fileno(), 2)
            try:
                super().exec_module(module)
            except Exception:
                held.seek(0)
                terminal.write(held.read())
                raise
            finally:
                os.dup2(terminal.fileno(), 2)
