"""Problems by reference: a name in the zoo, `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import model_zoo
from tuning import storage
from tuning.errors import UsageError


def get(reference: str) -> model_zoo.Problem:
    if ":" not in reference:
        try:
            return model_zoo.get(reference)
        except ValueError as error:
            raise UsageError(f"{error} Name one of your own as file.py:name.") from None
    home, _, name = reference.rpartition(":")
    problem = getattr(_import(home), name, None)
    if not isinstance(problem, model_zoo.Problem):
        raise UsageError(f"{home} has no model_zoo.Problem named {name!r}.")
    return problem


def locate(reference: str, folder: Path) -> str:
    """The reference in its one spelling, with a file's path taken from `folder`."""
    home, _, name = reference.rpartition(":")
    if home.endswith(".py"):
        return f"{(folder / Path(home).expanduser()).resolve()}:{name}"
    return reference if home else get(reference).name


def source_digest(reference: str) -> str:
    """Changes when the file that defines a user's problem does."""
    home = reference.rpartition(":")[0]
    source = getattr(_import(home), "__file__", None) if home else None
    return storage.digest(Path(source).read_bytes().hex()) if source else ""


@functools.cache
def _import(home: str) -> ModuleType:
    if not home.endswith(".py"):
        try:
            return importlib.import_module(home)
        except (ModuleNotFoundError, ValueError, TypeError) as error:
            raise UsageError(f"Cannot import {home!r}: {error}. For a file, add .py.") from error
    path = Path(home)
    spec = importlib.util.spec_from_file_location(f"problem_{storage.digest(home)}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"There is no file {path}.")
    sys.path.append(str(path.parent))  # As a script would, it finds the modules beside it.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
