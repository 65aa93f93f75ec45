"""The twelve problems. Functions are named by string so that listing them imports no Keras."""

from __future__ import annotations

import difflib
import importlib
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from model_zoo.data import images, parsing, text
from model_zoo.problem import Problem

if TYPE_CHECKING:
    import keras

_PROBLEMS = (
    # Chen, Wolfe, Li and Kyrillidis
    Problem(
        name="cifar10-resnet20",
        parameters=273_066,
        batch_size=128,
        epochs=(30, 75, 150, 300),
        metric="error",
        data=images.CIFAR10,
        model="model_zoo.models.resnet:resnet20",
        loss="model_zoo.losses:cross_entropy",
    ),
    Problem(
        name="tinyimagenet-resnet56",
        parameters=870_056,
        batch_size=128,
        epochs=(20, 40),
        metric="error",
        data=images.TINY_IMAGENET,
        model="model_zoo.models.resnet:resnet56",
        loss="model_zoo.losses:cross_entropy",
    ),
    Problem(
        name="cifar100-vgg16",
        parameters=15_038_116,
        batch_size=128,
        epochs=(75, 150, 300),
        metric="error",
        data=images.CIFAR100,
        model="model_zoo.models.vgg:vgg16",
        loss="model_zoo.losses:cross_entropy",
    ),
    Problem(
        name="stl10-wrn16-8",
        parameters=10_961_370,
        batch_size=64,
        epochs=(50, 100, 200),
        metric="error",
        data=images.STL10,
        model="model_zoo.models.resnet:wide_resnet",
        loss="model_zoo.losses:cross_entropy",
    ),
    Problem(
        name="ptb-lstm",
        parameters=19_775_200,
        batch_size=20,
        epochs=(25, 39),
        metric="perplexity",
        data=text.PTB,
        model="model_zoo.models.language:ptb",
        loss="model_zoo.models.language:summed_over_time",
        score="model_zoo.models.language:perplexity",
        shuffle=False,
        clipping={"global_clipnorm": 5.0},
        arrange=partial(text.in_streams, 35),
    ),
    Problem(
        name="fmnist-capsnet",
        parameters=8_215_568,
        batch_size=128,
        epochs=(50, 100),
        metric="error",
        data=images.FASHION_MNIST,
        model="model_zoo.models.capsnet:build",
        loss="model_zoo.losses:own_loss",
        score="model_zoo.models.capsnet:error_percent",
        arrange=images.with_labels_as_input,
    ),
    Problem(
        name="mnist-vae",
        parameters=1_133_844,
        batch_size=100,
        epochs=(50, 100, 200),
        metric="loss",
        data=images.MNIST,
        model="model_zoo.models.vae:build",
        loss="model_zoo.losses:own_loss",
        score="model_zoo.models.vae:mean_loss",
        jit_on_cpu=True,
    ),
    Problem(
        name="cifar10-ncsn",
        parameters=30_117_635,
        batch_size=128,
        epochs=(512,),
        metric="loss",
        data=images.CIFAR10,
        model="model_zoo.models.ncsn:build",
        loss="model_zoo.losses:own_loss",
        score="model_zoo.scoring:mean_output",
        final_step="model_zoo.models.inception:SampleAndScore",
    ),
    # Wilson, Roelofs, Stern, Srebro and Recht. The parsers' sizes are those on GUM.
    Problem(
        name="cifar10-vgg-bn",
        parameters=14_991_946,
        batch_size=128,
        epochs=(250,),
        metric="error",
        data=images.CIFAR10,
        model="model_zoo.models.vgg:vgg_bn",
        loss="model_zoo.losses:cross_entropy",
    ),
    Problem(
        name="war-and-peace-lstm",
        parameters=247_191,
        batch_size=50,
        epochs=(200,),
        metric="loss",
        data=text.WAR_AND_PEACE,
        model="model_zoo.models.language:war_and_peace",
        loss="model_zoo.models.language:averaged_over_time",
        score="model_zoo.models.language:loss_per_token",
        shuffle=False,
        clipping={"clipvalue": 5.0},
        arrange=partial(text.in_streams, 50),
    ),
    Problem(
        name="span-parser",
        parameters=3_099_183,
        batch_size=10,
        epochs=(150,),
        metric="f1",
        data=parsing.SPANS,
        model="model_zoo.models.span_parser:build",
        loss="model_zoo.losses:own_loss",
        score="model_zoo.models.brackets:f1_percent",
        maximize=True,
        clipping={"global_clipnorm": 5.0},
    ),
    Problem(
        name="generative-parser",
        parameters=7_054_047,
        batch_size=20,
        epochs=(100,),
        metric="perplexity",
        data=parsing.LINEARISED,
        model="model_zoo.models.language:generative_parser",
        loss="model_zoo.models.language:summed_over_time",
        score="model_zoo.models.language:perplexity",
        shuffle=False,
        clipping={"global_clipnorm": 20.0},
        arrange=partial(text.in_streams, 50),
    ),
)


def names() -> list[str]:
    """The names that `get` takes."""
    return [problem.name for problem in _PROBLEMS]


def get(name: str) -> Problem:
    """The problem of that name, in any letter case."""
    wanted = str(name).strip().lower().replace("_", "-")
    if wanted in names():
        return _PROBLEMS[names().index(wanted)]
    close = difflib.get_close_matches(wanted, names(), n=1, cutoff=0.4)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown problem {name!r}.{hint} The problems are: {', '.join(names())}.")


def load_model(path: str | os.PathLike[str], **arguments: Any) -> keras.Model:
    """`keras.saving.load_model`, after registering the zoo's layers and losses."""
    import keras

    for problem in _PROBLEMS:
        for reference in (problem.model, problem.loss):
            importlib.import_module(str(reference).partition(":")[0])
    return keras.saving.load_model(path, **arguments)
