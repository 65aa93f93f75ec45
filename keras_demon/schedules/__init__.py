"""Schedules for the learning rate, momentum, weight decay or any other hyperparameter."""

from keras_demon.schedules.combinators import Delay, Join, Repeat, Scale, Staircase
from keras_demon.schedules.decays import REX, Cosine, Demon, Exponential, Linear
from keras_demon.schedules.formulas import Cyclical, EffectiveRate, Theorem1
from keras_demon.schedules.recipes import (
    fixed_decay,
    get,
    names,
    one_cycle,
    one_cycle_momentum,
    smooth_decay,
    step_decay,
    warmup,
    warmup_stable_decay,
)
from keras_demon.schedules.schedule import Over, Schedule, piece

__all__ = [
    "REX",
    "Cosine",
    "Cyclical",
    "Delay",
    "Demon",
    "EffectiveRate",
    "Exponential",
    "Join",
    "Linear",
    "Over",
    "Repeat",
    "Scale",
    "Schedule",
    "Staircase",
    "Theorem1",
    "fixed_decay",
    "get",
    "names",
    "one_cycle",
    "one_cycle_momentum",
    "piece",
    "smooth_decay",
    "step_decay",
    "warmup",
    "warmup_stable_decay",
]
