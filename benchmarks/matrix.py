"""Muon's and SOAP's updates alone, beside Keras's and optax's Muon and pytorch-optimizer's SOAP."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

import keras_demon
from benchmarks import update
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import Ratio, race

PERIOD = 10  # Of SOAP's refresh, which a timing must include.
MATRICES: dict[str, list[Shape]] = {
    "resnet56": [(9 * x[2], x[3]) for x in SHAPES["resnet56"] if len(x) == 4],
    "transformer": [x for x in SHAPES["transformer"][1:] if x[1:]][:24],
    "wide": [(784, 1024), (1024, 1024), (1024, 256)],
    "small": [(20, 64), (64, 64), (64, 5)],
}


def _whole_period(step: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: [step() for _ in range(PERIOD)]


def compare() -> Iterator[Ratio]:
    import pytorch_optimizer

    update.warm_up()
    for name, shapes in MATRICES.items():
        ours = {
            "Muon": keras_demon.DemonMuon(total_steps=update.HORIZON),
            "SOAP": keras_demon.DemonSOAP(
                total_steps=update.HORIZON, precondition_frequency=PERIOD
            ),
        }
        peers = {
            "Muon": {"Keras": update.keras_step(keras.optimizers.Muon(), shapes, update.FIT_MODE)},
            "SOAP": {"pytorch-optimizer": update.torch_step(pytorch_optimizer.SOAP, shapes)},
        }
        if update.BACKEND == "jax":
            import optax

            peers["Muon"]["optax"] = update.optax_step(optax.contrib.muon(1e-3), shapes)
        for rule, optimizer in ours.items():
            steps = peers[rule] | {"ours": update.keras_step(optimizer, shapes, update.FIT_MODE)}
            times = race({key: _whole_period(step) for key, step in steps.items()}, rounds=3)
            for peer in peers[rule]:
                theirs, own = (times[key].later / PERIOD for key in (peer, "ours"))
                yield Ratio(rule, name, f"{update.BACKEND}, against {peer}", theirs, own)
