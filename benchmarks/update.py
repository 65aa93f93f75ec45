"""The update alone, beside stock Keras, optax and torch's fused kernels.

python -m benchmarks.update [SHAPES...]        # on the backend in KERAS_BACKEND
"""

from collections.abc import Callable
from typing import Annotated, Any

import keras
import typer

import keras_demon
from benchmarks.shapes import SHAPES, Shape, random_arrays, random_variables
from benchmarks.timing import print_table, race

HORIZON = 10**6
MODES = {"tensorflow": ("eager", "graph", "xla"), "jax": ("eager", "xla"), "torch": ("eager",)}
PAIRS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "Adam": (keras.optimizers.Adam, lambda: keras_demon.DemonAdam(total_steps=HORIZON)),
    "SGD": (
        lambda: keras.optimizers.SGD(momentum=0.9),
        lambda: keras_demon.DemonSGD(total_steps=HORIZON),
    ),
}


def keras_step(optimizer: Any, shapes: list[Shape], mode: str) -> Callable[[], Any]:
    """One update, finished by the time that it returns. The first also builds the slots."""
    # Gradients come from variables: constants would be folded, and arguments cost Python time.
    weights, sources = random_variables(shapes), random_variables(shapes, seed=1)

    def apply() -> Any:
        optimizer.apply([keras.ops.convert_to_tensor(x.value) for x in sources], weights)

    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        step = apply if mode == "eager" else tf.function(apply, jit_compile=mode == "xla")
        return lambda: (step(), tf.test.experimental.sync_devices())
    if keras.config.backend() == "torch":
        import torch

        return lambda: (torch.no_grad()(apply)(), weights[-1].value.ravel()[0].item())

    import jax

    if mode == "eager":
        return lambda: (apply(), jax.block_until_ready([weight.value for weight in weights]))
    gradients = [source.value for source in sources]
    held: list[Any] = []
    # Results must come in the order of the arguments, or XLA copies them into place.
    update = jax.jit(lambda w, s, g: optimizer.stateless_apply(s, g, w), donate_argnums=(0, 1))

    def jitted() -> None:
        if not held:
            optimizer.build(weights)
            held[:] = [[x.value for x in group] for group in (weights, optimizer.variables)]
        held[:] = jax.block_until_ready(update(*held, gradients))

    return jitted


def optax_step(rule: str, shapes: list[Shape]) -> Callable[[], Any]:
    import jax
    import optax

    optimizer = optax.adam(1e-3) if rule == "Adam" else optax.sgd(0.01, momentum=0.9)
    weights, gradients = (jax.device_put(random_arrays(shapes, seed)) for seed in (0, 1))
    held = [weights, optimizer.init(weights)]

    def update(weights: Any, state: Any, gradients: Any) -> Any:
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        held[:] = jax.block_until_ready(compiled(*held, gradients))

    return step


def torch_fused_step(rule: str, shapes: list[Shape]) -> Callable[[], Any]:
    import torch

    weights = [torch.nn.Parameter(torch.from_numpy(x)) for x in random_arrays(shapes, 0)]
    for weight, gradient in zip(weights, random_arrays(shapes, 1), strict=True):
        weight.grad = torch.from_numpy(gradient)
    if rule == "Adam":
        return torch.optim.Adam(weights, fused=True).step
    return torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True).step


def warm_up() -> None:
    """Libraries load on first use; that is no optimizer's first step."""
    for make in PAIRS["Adam"]:
        for mode in MODES[keras.config.backend()]:
            keras_step(make(), [(3,)], mode)()


def main(
    shapes: Annotated[list[str] | None, typer.Argument(help=", ".join(SHAPES))] = None,
    peers: Annotated[bool, typer.Option(help="Time optax and torch as well.")] = True,
) -> None:
    warm_up()
    rows, modes = [], MODES[keras.config.backend()]
    for name in shapes or ["lstm", "resnet56"]:
        for rule, (make_stock, make_ours) in PAIRS.items():
            for mode in modes:
                contenders = {
                    "stock": keras_step(make_stock(), SHAPES[name], mode),
                    "ours": keras_step(make_ours(), SHAPES[name], mode),
                }
                if peers and mode == modes[-1]:
                    contenders["optax"] = optax_step(rule, SHAPES[name])
                    contenders["torch"] = torch_fused_step(rule, SHAPES[name])
                stock, ours, *others = race(contenders).values()
                times = [1e3 * stock.later, 1e3 * ours.later, stock.later / ours.later]
                firsts = [stock.first, ours.first]
                rows.append([name, rule, mode, *times, *firsts, *(1e3 * x.later for x in others)])
    header = ["shapes", "rule", "mode", "stock ms", "Demon ms", "speed-up"]
    header += ["stock first s", "Demon first s", *(["optax ms", "torch fused ms"] * peers)]
    print_table(f"One update on {keras.config.backend()}", header, rows)


if __name__ == "__main__":
    typer.run(main)
