"""Demon (decaying momentum), and the optimizers and schedules that it is compared with."""

import importlib
from typing import Any

from keras_demon import saving, schedules
from keras_demon.batch_norm import refresh_batch_norm
from keras_demon.callbacks import companion  # noqa: F401  (It joins Keras's callback lists.)
from keras_demon.callbacks.fit_horizon import FitHorizon
from keras_demon.callbacks.logger import LogHyperparameters
from keras_demon.callbacks.plateau import DecayOnPlateau, DemonOnPlateau
from keras_demon.convert import from_keras
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.hyperparameters.multipliers import layerwise_decay
from keras_demon.loss_scale import LossScaleOptimizer
from keras_demon.models import evaluating, optimizers_of
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.adagrad import Adagrad
from keras_demon.optimizers.adam import Adam, AdamW
from keras_demon.optimizers.aggmo import AggMo
from keras_demon.optimizers.demon_adam import DemonAdam
from keras_demon.optimizers.demon_sgd import DemonSGD
from keras_demon.optimizers.lazy_adam import LazyAdam
from keras_demon.optimizers.muon import DemonMuon, Muon
from keras_demon.optimizers.padam import Padam
from keras_demon.optimizers.qhadam import QHAdam
from keras_demon.optimizers.qhm import QHM
from keras_demon.optimizers.radam import RAdam
from keras_demon.optimizers.rmsprop import RMSprop
from keras_demon.optimizers.schedule_free import ScheduleFreeAdamW
from keras_demon.optimizers.sgd import SGD, SGDW
from keras_demon.optimizers.soap import SOAP, DemonSOAP
from keras_demon.optimizers.wrappers import SWA, Lookahead
from keras_demon.optimizers.yellowfin import YellowFin
from keras_demon.registry import get, names, register
from keras_demon.rule import Rule, Slot

__all__ = [
    "QHM",
    "SGD",
    "SGDW",
    "SOAP",
    "SWA",
    "Adagrad",
    "Adam",
    "AdamW",
    "AggMo",
    "DecayOnPlateau",
    "DemonAdam",
    "DemonMuon",
    "DemonOnPlateau",
    "DemonSGD",
    "DemonSOAP",
    "FitHorizon",
    "Hyperparameter",
    "LazyAdam",
    "LogHyperparameters",
    "Lookahead",
    "LossScaleOptimizer",
    "Muon",
    "Optimizer",
    "Padam",
    "QHAdam",
    "RAdam",
    "RMSprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
    "YellowFin",
    "evaluating",
    "from_keras",
    "get",
    "layerwise_decay",
    "names",
    "optimizers_of",
    "refresh_batch_norm",
    "register",
    "saving",
    "schedules",
]


def __getattr__(name: str) -> Any:
    if name == "distribute":  # Only on demand: it imports TensorFlow.
        return importlib.import_module("keras_demon.distribute")
    raise AttributeError(f"module 'keras_demon' has no attribute {name!r}")
