"""Which files in a folder are a Tuner's."""

import contextlib
import re
from pathlib import Path

from tuning import results, storage
from tuning.errors import UsageError

_KEY = "[0-9a-f]{20}(-[0-9a-f]{8})?"
_FILES = {
    "runs": rf"{_KEY}\.json",
    "weights": rf"{_KEY}\.(npz|json)",
    "checkpoints": rf"{_KEY}\.npz",
    "searches": r"\d{6}\.jsonl",
}


def check_is_free(folder: Path) -> None:
    """A Tuner writes its journal first, so without one, these files are someone else's."""
    if not (folder / results.JOURNAL).exists():
        for name in (results.SEARCH, results.TABLE, results.RESULT, results.REQUEST):
            if (folder / name).exists():
                raise UsageError(
                    f"{folder} has a {name} that no Tuner wrote. Choose another project_name."
                )


def remove_searches(folder: Path) -> None:
    """Delete what Tuners wrote, unless one is still running."""
    if not (folder / results.JOURNAL).exists():
        return
    with storage.locked(folder):
        for name, pattern in _FILES.items():
            for path in (folder / name).glob("*"):
                if re.fullmatch(pattern, path.name):
                    path.unlink()
            with contextlib.suppress(OSError):  # It is absent, or holds a user's files.
                (folder / name).rmdir()
        for name in (results.TABLE, results.SEARCH, results.JOURNAL):
            (folder / name).unlink(missing_ok=True)
