"""Our optimizers and schedules beside other people's, over 100 steps."""

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import schedules
from tests.keras_demon.support import (
    BACKEND,
    arrays,
    assert_close,
    gradient_batches,
    run,
    variables,
)

BATCHES = gradient_batches(100, [(4, 3), (5,)])
START = arrays(0, [(4, 3), (5,)])


def steps(optimizer):
    return list(run(optimizer, variables(START), BATCHES))


def jitted_steps(optimizer):
    """Called eagerly on JAX, a stock optimizer compiles each of its branches at each step."""
    import jax

    optimizer.build(variables(START))
    values, state = START, [variable.value for variable in optimizer.variables]
    step = jax.jit(optimizer.stateless_apply)
    for batch in BATCHES:
        values, state = step(state, batch, values)
        yield values


def torch_steps(make, make_scheduler=None):
    import torch

    weights = [torch.nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in START]
    optimizer = make(weights)
    scheduler = make_scheduler and make_scheduler(optimizer)
    for batch in BATCHES:
        for weight, gradient in zip(weights, batch, strict=True):
            weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        yield [weight.detach().numpy().copy() for weight in weights]
        if scheduler:
            scheduler.step()


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "clipnorm": 1.0}),
        ("SGD", {"momentum": 0.9, "use_ema": True, "ema_overwrite_frequency": 7}),
        ("Adam", {"global_clipnorm": 1.0}),
        ("Adam", {"amsgrad": True, "gradient_accumulation_steps": 3}),
        ("AdamW", {}),
        ("Adagrad", {}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        (
            "Adam",
            {
                "learning_rate": keras.optimizers.schedules.CosineDecay(
                    1e-3, 80, warmup_target=3e-3, warmup_steps=9
                )
            },
        ),
        ("SGD", {"learning_rate": lambda: 0.02}),
    ],
)
@pytest.mark.slow_on("jax")
def test_keras(kind, arguments):
    ours, theirs = (
        getattr(module, kind)(**arguments) for module in (keras_demon, keras.optimizers)
    )
    assert_close(steps(ours), steps(theirs) if BACKEND == "tensorflow" else jitted_steps(theirs))


def test_padam_at_one_half_is_kerass_amsgrad():
    amsgrad = keras.optimizers.Adam(1e-3, epsilon=1e-8, amsgrad=True)
    assert_close(steps(keras_demon.Padam(1e-3, partial=0.5)), steps(amsgrad))


def test_the_tensorflow_presets_are_tensorflows_own_kernels():
    import tensorflow as tf

    for name, make in (("adagrad", "AdagradOptimizer"), ("rmsprop", "RMSPropOptimizer")):
        theirs, weights = getattr(tf.compat.v1.train, make)(0.01), [tf.Variable(x) for x in START]
        for batch in BATCHES:
            theirs.apply_gradients(zip(batch, weights, strict=True))
        ours = keras_demon.get(name, preset="tensorflow", learning_rate=0.01)
        assert_close(steps(ours)[-1], [weight.numpy() for weight in weights])


@pytest.mark.backend("torch")
class TestTorch:
    @pytest.mark.parametrize(
        ("ours", "kind", "arguments"),
        [
            (
                lambda: keras_demon.QHM(0.1, 0.99, 0.7),
                "QHM",
                {"lr": 0.1, "momentum": 0.99, "nu": 0.7},
            ),
            (lambda: keras_demon.QHAdam(nu_2=0.8), "QHAdam", {"lr": 1e-3, "nus": (0.7, 0.8)}),
            (lambda: keras_demon.AggMo(1e-3), "AggMo", {"lr": 1e-3}),
        ],
    )
    def test_torch_optimizer(self, ours, kind, arguments):
        import torch_optimizer

        theirs = torch_steps(lambda weights: getattr(torch_optimizer, kind)(weights, **arguments))
        assert_close(steps(ours()), theirs)

    @pytest.mark.parametrize("kind", ["Adagrad", "RMSprop", "Adam"])
    def test_the_torch_presets(self, kind):
        import torch

        ours = keras_demon.get(kind, preset="torch", learning_rate=1e-3)
        assert_close(
            steps(ours), torch_steps(lambda weights: getattr(torch.optim, kind)(weights, 1e-3))
        )

    def test_one_cycle(self):
        import torch

        def one_cycle(optimizer):
            # torch puts the ends on the first and last step: its 101 steps are our horizon of 100.
            return torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.01, 101, pct_start=51 / 101, anneal_strategy="linear", div_factor=10,
                final_div_factor=1,
            )  # fmt: skip

        rate, momentum = schedules.one_cycle(0.01), schedules.one_cycle_momentum()
        ours = keras_demon.Adam(rate, momentum, epsilon=1e-12, total_steps=100)
        theirs = torch_steps(lambda weights: torch.optim.Adam(weights, eps=1e-12), one_cycle)
        assert_close(steps(ours), theirs)

    def test_rex(self):
        import pytorch_optimizer
        import torch

        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.5)
        theirs = pytorch_optimizer.REXScheduler(optimizer, 100, max_lr=0.5)
        rates = []
        for step in range(100):
            theirs.step_t = step
            rates.append(theirs.get_linear_lr())
        np.testing.assert_allclose(schedules.REX(0.5).values(100), rates, atol=1e-6)
