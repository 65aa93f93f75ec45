"""The shapes of real models' weights, and random tensors of those shapes."""

import numpy as np

Shape = tuple[int, ...]


def _resnet(blocks: int) -> list[Shape]:
    widths = [16] + [width for width in (16, 32, 64) for _ in range(2 * blocks)]
    shapes: list[Shape] = []
    for inputs, width in zip([3, *widths], widths, strict=False):
        shapes += [(3, 3, inputs, width), (width,), (width,)]
    return [*shapes, (64, 10), (10,)]


def _transformer(layers: int, width: int) -> list[Shape]:
    attention: list[Shape] = [(width, width), (width,)] * 4
    feed_forward: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    norms: list[Shape] = [(width,)] * 4
    return [(8000, width), *(attention + feed_forward + norms) * layers]


_LSTM_LAYER: list[Shape] = [(650, 2600), (650, 2600), (2600,)]

SHAPES: dict[str, list[Shape]] = {
    "lstm": [(10000, 650), *_LSTM_LAYER * 2, (650, 10000), (10000,)],
    "resnet56": _resnet(9),
    "transformer": _transformer(24, 192),
    "tiny": [(8, 8), (8,)] * 1000,
    "huge": [(10000, 10000)],
    "embedding": [(1_000_000, 32)],
    "small": [(20, 64), (64,), (64, 64), (64,), (64, 5), (5,)],
}


def random_arrays(shapes: list[Shape], seed: int) -> list[np.ndarray]:
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, dtype="float32") for shape in shapes]
