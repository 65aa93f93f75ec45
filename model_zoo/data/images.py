"""The image data sets."""

import gzip
from pathlib import Path

import numpy as np

from model_zoo.splits import DataError, Splits


class MNIST:
    @staticmethod
    def splits(data_dir: Path | None) -> Splits:
        def read(name: str, header: int) -> np.ndarray:
            path = Path(data_dir or ".", "mnist", name)
            if not path.is_file():
                raise DataError(f"{path} is missing.")
            return np.frombuffer(bytearray(gzip.decompress(path.read_bytes())), np.uint8)[header:]

        train, test = (
            (
                read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1),
                read(f"{prefix}-labels-idx1-ubyte.gz", 8).astype(np.int32),
            )
            for prefix in ("train", "t10k")
        )
        return Splits(train=train, test=test)
