"""A problem's examples, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# (x, y): each an array, or a dict of arrays, with examples on axis 0.
Split = tuple[Any, Any]


class DataError(Exception):
    """Data is missing or unusable. The message names the file and the remedy."""


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Training, validation and test examples, and the symbols that any ids in them stand for."""

    train: Split
    test: Split
    validation: Split | None = None
    vocabularies: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    # Set where the order of the rows suits this batch size only.
    batch_size: int | None = None

    def map(self, change: Callable[[Split], Split]) -> Splits:
        """Apply `change` to each split."""
        validation = None if self.validation is None else change(self.validation)
        return replace(
            self, train=change(self.train), validation=validation, test=change(self.test)
        )

    def hold_out(self) -> Splits:
        """Make the last tenth of the training set the validation split, unless there is one."""
        if self.validation is not None:
            return self
        total = size(self.train)
        if total < 2:
            raise DataError(f"Cannot hold out validation data from {total} training example(s).")
        cut = total - max(total // 10, 1)
        return replace(
            self, train=rows(self.train, slice(cut)), validation=rows(self.train, slice(cut, None))
        )


def size(split: Split) -> int:
    """The number of examples."""
    x = split[0]
    return len(next(iter(x.values())) if isinstance(x, Mapping) else x)


def map_arrays(change: Callable[[Any], Any], split: Split) -> Split:
    """Apply `change` to each array."""
    x, y = (
        {name: change(array) for name, array in part.items()}
        if isinstance(part, Mapping)
        else change(part)
        for part in split
    )
    return x, y


def rows(split: Split, index: Any) -> Split:
    """The examples at `index`; a slice copies nothing."""
    return map_arrays(lambda array: array[index], split)


def batches(split: Split, batch_size: int) -> Iterator[Split]:
    """Consecutive slices of `batch_size` examples; the last may be shorter."""
    for start in range(0, size(split), batch_size):
        yield rows(split, slice(start, start + batch_size))
