"""The update alone, beside stock Keras, optax and torch's fused kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

import keras_demon
from benchmarks.shapes import SHAPES, Shape, random_arrays
from benchmarks.timing import Ratio, race

BACKEND = keras.config.backend()
HORIZON = 10**6
SLICES = 8192  # In the embedding's gradient, which is sparse on TensorFlow alone.
MODES = {"tensorflow": ("eager", "graph", "XLA"), "jax": ("eager", "XLA"), "torch": ("eager",)}
FIT_MODE = {"tensorflow": "graph", "jax": "XLA", "torch": "eager"}[BACKEND]  # On a CPU.
PAIRS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "Adam": (keras.optimizers.Adam, lambda: keras_demon.DemonAdam(total_steps=HORIZON)),
    "SGD": (
        lambda: keras.optimizers.SGD(momentum=0.9),
        lambda: keras_demon.DemonSGD(total_steps=HORIZON),
    ),
}


def random_variables(shapes: list[Shape], seed: int = 0) -> list[Any]:
    return [keras.Variable(array) for array in random_arrays(shapes, seed)]


def gradient_reader(shapes: list[Shape]) -> Callable[[], list[Any]]:
    """Gradients come from variables: constants would be folded, and arguments cost Python time."""
    if BACKEND != "tensorflow":
        sources = random_variables(shapes, seed=1)
        return lambda: [source.value for source in sources]
    import tensorflow as tf

    if shapes is not SHAPES["embedding"]:
        sources = random_variables(shapes, seed=1)
        return lambda: [source.value.read_value() for source in sources]
    ((rows, width),) = shapes
    indices = tf.Variable(np.random.default_rng(0).integers(rows, size=SLICES))
    values = tf.Variable(*random_arrays([(SLICES, width)], seed=1))
    return lambda: [
        tf.IndexedSlices(values.read_value(), indices.read_value(), tf.constant([rows, width]))
    ]


def wait_for_tensorflow() -> Callable[[], Any]:
    import tensorflow as tf

    on_a_gpu = tf.config.list_logical_devices("GPU")
    return tf.test.experimental.sync_devices if on_a_gpu else lambda: None


def keras_step(optimizer: Any, shapes: list[Shape], mode: str) -> Callable[[], Any]:
    """One update, finished by the time that it returns. The first also builds the slots."""
    weights, read = random_variables(shapes), gradient_reader(shapes)
    gradients = read()

    def apply() -> Any:
        optimizer.apply(gradients if mode == "eager" else read(), weights)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        step = apply if mode == "eager" else tf.function(apply, jit_compile=mode == "XLA")
        wait = wait_for_tensorflow()
        return lambda: (step(), wait())
    if BACKEND == "torch":
        import torch

        return lambda: (torch.no_grad()(apply)(), weights[-1].value.ravel()[0].item())

    import jax

    if mode == "eager":
        return lambda: (apply(), jax.block_until_ready([weight.value for weight in weights]))
    held: list[Any] = []
    # Results must come in the order of the arguments, or XLA copies them into place.
    update = jax.jit(lambda w, s, g: optimizer.stateless_apply(s, g, w), donate_argnums=(0, 1))

    def jitted() -> None:
        if not held:
            optimizer.build(weights)
            held[:] = [[x.value for x in group] for group in (weights, optimizer.variables)]
        held[:] = jax.block_until_ready(update(*held, gradients))

    return jitted


def optax_step(optimizer: Any, shapes: list[Shape]) -> Callable[[], Any]:
    import jax
    import optax

    weights, gradients = (jax.device_put(random_arrays(shapes, seed)) for seed in (0, 1))
    held = [weights, optimizer.init(weights)]

    def update(weights: Any, state: Any, gradients: Any) -> Any:
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        held[:] = jax.block_until_ready(compiled(*held, gradients))

    return step


def torch_step(make: Callable[[list[Any]], Any], shapes: list[Shape]) -> Callable[[], Any]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = [torch.nn.Parameter(torch.tensor(x, device=device)) for x in random_arrays(shapes, 0)]
    for weight, gradient in zip(weights, random_arrays(shapes, 1), strict=True):
        weight.grad = torch.tensor(gradient, device=device)
    optimizer = make(weights)
    return lambda: (optimizer.step(), weights[-1].ravel()[0].item())


def peer_step(rule: str, shapes: list[Shape]) -> Callable[[], Any]:
    if BACKEND == "jax":
        import optax

        return optax_step(optax.adam(1e-3) if rule == "Adam" else optax.sgd(0.01, 0.9), shapes)
    import torch

    kind, arguments = (torch.optim.Adam, ()) if rule == "Adam" else (torch.optim.SGD, (0.01, 0.9))
    return torch_step(lambda weights: kind(weights, *arguments, fused=True), shapes)


def warm_up() -> None:
    """Libraries load on first use; that is no optimizer's first step."""
    for make in PAIRS["Adam"]:
        for mode in MODES[BACKEND]:
            keras_step(make(), [(3,)], mode)()


def compare(name: str) -> Iterator[Ratio]:
    warm_up()
    shapes = SHAPES[name]
    peer = "optax" if BACKEND == "jax" else "fused"
    for rule, makers in PAIRS.items():
        for mode in MODES[BACKEND]:
            contenders = {
                "stock": keras_step(makers[0](), shapes, mode),
                "ours": keras_step(makers[1](), shapes, mode),
            }
            if mode == FIT_MODE and name in ("lstm", "resnet56", "huge"):
                contenders[peer] = peer_step(rule, shapes)
            stock, ours, *others = race(contenders).values()
            cell = f"{name}, {rule}", f"{BACKEND}, {mode}"
            yield Ratio("The update", *cell, stock.later, ours.later)
            yield Ratio("The first update", *cell, stock.first, ours.first)
            for other in others:
                column = f"{cell[1]} against {peer}"
                yield Ratio("The update, outside Keras", cell[0], column, other.later, ours.later)
