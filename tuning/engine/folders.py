"""Where the executor keeps runs."""

import uuid
from collections import defaultdict
from pathlib import Path

from tuning import results
from tuning.engine.trial import Stored

CHECKPOINT_SECONDS = 60.0


class SearchFolder:
    """No file is ever written over: runs that share a key each add a suffix of their own."""

    writes = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._suffixed: dict[str, list[str]] | None = None

    @property
    def checkpoint_seconds(self) -> float:
        return CHECKPOINT_SECONDS

    def run_path(self, key: str) -> Path:
        return results.run_path(self.path, key)

    def checkpoint_path(self, key: str) -> Path:
        return self.path / "checkpoints" / f"{key}.npz"

    def weights_path(self, key: str) -> Path:
        return self.path / "weights" / f"{key}.npz"

    def read(self, key: str) -> Stored:
        return Stored(key, results.read_run(self.run_path(key)))

    def candidates(self, key: str) -> list[Stored]:
        """The newest first."""
        names = [key, *self._index().get(key, ())]
        return [self.read(name) for name in reversed(names) if self.run_path(name).exists()]

    def with_suffix(self, key: str) -> str:
        self._index()[key].append(name := f"{key}-{uuid.uuid4().hex[:8]}")
        return name

    def look_again(self) -> None:
        """For what other processes have written."""
        self._suffixed = None

    def _index(self) -> dict[str, list[str]]:
        if self._suffixed is None:
            self._suffixed = defaultdict(list)
            paths = (self.path / "runs").glob("[!.]*-*.json")
            for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
                self._suffixed[path.stem.partition("-")[0]].append(path.stem)
        return self._suffixed


class RunFolder(SearchFolder):
    """`train`'s, with its one run. In a cluster, one process `writes`."""

    CHECKPOINT = "checkpoint.npz"

    def __init__(self, path: Path, writes: bool) -> None:
        super().__init__(path)
        self.writes = writes

    @property
    def checkpoint_seconds(self) -> float:
        return 0 if self.writes else float("inf")

    def run_path(self, key: str) -> Path:
        return self.path / results.RESULT

    def checkpoint_path(self, key: str) -> Path:
        return self.path / self.CHECKPOINT
