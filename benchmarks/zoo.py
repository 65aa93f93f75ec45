"""Speed, memory and short runs of the zoo's problems, under TensorFlow on Linux."""

import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import typer

import keras_demon
import model_zoo
from benchmarks.timing import Ratio, in_new_process, print_ratios, print_table, race
from model_zoo import backend
from model_zoo.models.pixels import Augment
from model_zoo.splits import size
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays
from tuning.loop.on_tensorflow import DeviceArrays


class Effort(NamedTuple):
    batch_size: int
    steps: int  # In a timed turn.
    limit: int | None  # Examples in a short run,
    epochs: int  # and its epochs.


# What two CPU cores do in about a second, and in about a minute.
ON_A_CPU = {
    "cifar10-resnet20": Effort(128, 5, 5000, 2),
    "tinyimagenet-resnet56": Effort(16, 3, 400, 15),
    "cifar100-vgg16": Effort(32, 3, 800, 20),
    "stl10-wrn16-8": Effort(2, 2, 300, 1),
    "ptb-lstm": Effort(20, 3, 2000, 1),
    "fmnist-capsnet": Effort(32, 3, 2000, 1),
    "mnist-vae": Effort(100, 300, None, 1),
    "cifar10-ncsn": Effort(2, 2, 100, 1),
    "cifar10-vgg-bn": Effort(32, 3, 4000, 6),
    "war-and-peace-lstm": Effort(50, 30, None, 1),
    "span-parser": Effort(10, 10, None, 1),
    "generative-parser": Effort(20, 3, 2000, 1),
}

# One order of operations, and freed blocks given back: else peaks differ by tens of MB by chance.
STEADY = {"TF_NUM_INTEROP_THREADS": "1", "MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}

app = typer.Typer(help=__doc__)
Names = Annotated[list[str] | None, typer.Argument(help="Problems; all by default.")]
FullSize = Annotated[bool, typer.Option(help="Use the papers' batch sizes throughout.")]


class EpochClock(keras.callbacks.Callback):
    """Leaves out what `fit` spends on setting up, which a real epoch would dwarf."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def sizes(problem: model_zoo.Problem, full_size: bool) -> tuple[int, int]:
    effort = ON_A_CPU[problem.name]
    return problem.batch_size if full_size else effort.batch_size, effort.steps


def our_loop(problem: model_zoo.Problem, splits: model_zoo.Splits, batch_size: int) -> Loop:
    optimizer = keras_demon.DemonAdam(1e-5, total_steps=10_000, **problem.clipping)
    model = problem.build(optimizer, splits, batch_size=batch_size)
    # Unshuffled, as `fit` is below: the span parser's time depends on which sentences meet.
    return Loop(model, Arrays(splits.train, batch_size))


def input_seconds(model: keras.Model, split: model_zoo.Split, batch_size: int) -> float:
    """Gathering a batch, then casting, augmenting and scaling it, in a graph loop."""
    kinds = (Augment, keras.layers.Normalization, keras.layers.Rescaling)
    stages = [layer for layer in model.layers if isinstance(layer, kinds)]
    repeats = 100

    @tf.function
    def feed(data: Any, batches: Any) -> Any:
        def body(row: Any, used: Any) -> Any:
            x, *others = tf.nest.flatten(gather(data, batches[row]))
            for stage in stages:
                x = stage(x, training=True) if isinstance(stage, Augment) else stage(x)
            # Reading a value of each keeps the work from being pruned.
            firsts = [tf.cast(tf.reshape(array, [-1])[0], "float32") for array in (x, *others)]
            return row + 1, used + sum(firsts)

        return tf.while_loop(lambda row, _: row < repeats, body, (0, 0.0), parallel_iterations=1)[1]

    arrays = DeviceArrays(split)
    data, gather = arrays.tensors, arrays.gatherer()
    batches = tf.constant(
        np.random.default_rng(0).integers(size(split), size=(repeats, batch_size))
    )
    return race({"input": lambda: float(feed(data, batches))}, rounds=3)["input"].later / repeats


def step_ratios(name: str, data_dir: Path | None, full: bool, rounds: int) -> Iterator[Ratio]:
    problem = model_zoo.get(name)
    batch_size, steps = sizes(problem, full)
    splits = problem.load(data_dir, limit=batch_size * steps, batch_size=batch_size)
    loop = our_loop(problem, splits, batch_size)

    def stock(jit: bool) -> Callable[[EpochClock], Any]:
        # XLA needs the span parser's batches at their padded width.
        shapes = mock.patch.object(backend, "shapes_can_depend_on_data", lambda: not jit)
        optimizer = keras.optimizers.Adam(1e-4, **problem.clipping)
        with shapes:
            model = problem.build(optimizer, splits, batch_size=batch_size, jit_compile=jit)
        fit = partial(shapes(model.fit), *splits.train, batch_size, shuffle=False, verbose=0)
        return lambda clock: fit(callbacks=[clock])

    runs = [stock(False), stock(True), lambda clock: loop.fit(1, [clock])]
    steps = loop.train.steps or 1
    clocks = [EpochClock() for _ in runs]
    for _ in range(1 + rounds):
        for run, clock in zip(runs, clocks, strict=True):
            run(clock)
    graph, xla, ours = (statistics.median(x.seconds[1:]) / steps for x in clocks)
    cell = partial(Ratio, "A step of each problem", f"{name}, batch {batch_size}")
    yield cell("`fit`", graph, ours)
    yield cell("`fit`, `jit_compile=True`", xla, ours)
    yield cell("The step over its input", ours, input_seconds(loop.model, splits.train, batch_size))


def compare(data_dir: Path | None) -> Iterator[Ratio]:
    for name in model_zoo.names():
        yield from step_ratios(name, data_dir, full=False, rounds=3)


@app.command()
def speed(
    names: Names = None, data_dir: Path | None = None, full_size: FullSize = False, rounds: int = 3
) -> None:
    """Stock `fit` with stock Adam, against the loop of `keras-demon train` with Demon Adam."""
    chosen = names or model_zoo.names()
    print_ratios(x for name in chosen for x in step_ratios(name, data_dir, full_size, rounds))


def peak_mb(name: str, data_dir: Path | None, full: bool, limit: int | None) -> list[float]:
    """The data's size, the peak after reading it all and three steps, and the number of rows."""
    problem = model_zoo.get(name)
    batch_size, _ = sizes(problem, full)
    splits = problem.load(data_dir, limit=limit, batch_size=batch_size)
    parts = [split for split in (splits.train, splits.validation, splits.test) if split]
    arrays = keras.tree.flatten(parts)
    for array in arrays:
        array.max()
    loop = our_loop(problem, splits, batch_size)
    loop.train.cut(3)
    loop.fit(1)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [sum(array.nbytes for array in arrays) / 1e6, peak / 1e6, size(splits.train)]


@app.command()
def memory(
    names: Names = None, data_dir: Path | None = None, full_size: FullSize = False, repeats: int = 1
) -> None:
    """Peak memory with all the data, decoded from cold, against that with three batches of it."""

    def peaks(name: str) -> tuple[float, float, float]:
        job = partial(in_new_process, "benchmarks.zoo:peak_mb", name, data_dir, full_size)
        batch_size, _ = sizes(model_zoo.get(name), full_size)
        with tempfile.TemporaryDirectory() as cache:
            data, peak, count = job(None, KERAS_DEMON_CACHE=cache, **STEADY)
            # With the same short last batch, both runs trace the same graph.
            _, model, _ = job(
                3 * batch_size + count % batch_size, KERAS_DEMON_CACHE=cache, **STEADY
            )
        return data, model, peak

    rows = []
    for name in names or model_zoo.names():
        data, model, peak = np.min([peaks(name) for _ in range(repeats)], axis=0)
        rows.append([name, *map(round, (data, model, peak, model + 2 * data))])
    header = ["problem", "data MB", "three batches MB", "all data MB", "bound MB"]
    print_table("Peak resident memory", header, rows)


@app.command()
def learn(names: Names = None, data_dir: Path | None = None) -> None:
    """The test metric before and after a short run of Demon Adam at its defaults."""
    rows = []
    for problem in map(model_zoo.get, names or model_zoo.names()):
        batch_size, _, limit, epochs = ON_A_CPU[problem.name]
        splits = problem.load(data_dir, limit=limit, batch_size=batch_size)
        keras.utils.set_random_seed(0)
        optimizer = keras_demon.DemonAdam(**problem.clipping)
        model = problem.build(optimizer, splits, batch_size=batch_size)
        before = problem.evaluate(model, splits.test)
        options = {"shuffle": problem.shuffle, "callbacks": [keras_demon.FitHorizon()]}
        model.fit(*splits.train, batch_size, epochs, verbose=0, **options)
        run = [batch_size, size(splits.train), epochs, size(splits.test), problem.metric]
        rows.append([problem.name, *run, before, problem.evaluate(model, splits.test)])
    header = ["problem", "batch", "rows", "epochs", "test rows", "metric", "before", "after"]
    print_table("A short run", header, rows)


if __name__ == "__main__":
    app()
