"""Mistakes that the user can mend."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The command line shows the message, and no traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """An error for a misspelt name, with the nearest known one."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"Unknown {kind}: {name!r}.{hint} Choose from: {', '.join(known) or 'none'}.")
