"""The runs behind stored/format-1-*. Those were written by 0.1, and must never be written again."""

import keras
import numpy as np

import keras_demon

stock = keras.optimizers
X = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)


@keras.saving.register_keras_serializable("tests")
class Signum(keras_demon.Optimizer):
    """As the docs of 0.1 had it. Its small weights were packed then, and no longer are."""

    momentum = keras_demon.Hyperparameter(keras_demon.checks.MOMENTUM)

    def __init__(self, learning_rate=0.01, momentum=0.9, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum

    def slots(self):
        return {"average": 0.0}

    def rule(self, w, g, slots, h):
        m = h.momentum * slots["average"] + (1 - h.momentum) * g
        return w - h.learning_rate * keras.ops.tanh(9 * m), {"average": m}


OPTIMIZERS = {
    "plain": lambda: keras_demon.DemonAdam(0.01),
    "scaled": lambda: stock.LossScaleOptimizer(
        Signum(momentum=keras_demon.schedules.Demon(0.9)), 8.0, 3
    ),
    "multi": lambda: stock.MultiOptimizer(
        stock.OptimizerMap(
            Signum(momentum=keras_demon.schedules.Demon(0.9)), {".*layer0.*": stock.Adam()}
        )
    ),
}
LISTED = {
    "yellowfin": lambda: keras_demon.YellowFin(
        use_ema=True, gradient_accumulation_steps=2, clipnorm=1, weight_decay=0.1
    ),
    "scaled": OPTIMIZERS["scaled"],
}


def compiled(kind):
    dense = [keras.layers.Dense(2, "tanh", name=f"layer{i}") for i in range(5)]
    model, generator = keras.Sequential([keras.Input((2,)), *dense]), np.random.default_rng(0)
    model.set_weights([generator.normal(size=weight.shape) for weight in model.weights])
    model.compile(OPTIMIZERS[kind](), "mse")
    return model


def fit(model, *callbacks, initial_epoch=0):
    """Two epochs of four batches."""
    callbacks = [keras_demon.FitHorizon(), *callbacks]
    model.fit(X, X[::-1], 4, 2, 0, callbacks, shuffle=False, initial_epoch=initial_epoch)
    return model


def first_epoch(kind):
    model = compiled(kind)
    stop = lambda *_: setattr(model, "stop_training", True)  # noqa: E731
    return fit(model, keras.callbacks.LambdaCallback(on_epoch_end=stop))


def built(kind):
    """With a pack, a weight too large for it, and one that is left out of weight decay."""
    shapes = [(2,), (4100,), *[(2, 1)] * 8, ()]
    weights = [keras.Variable("ones", shape, name=f"w{i}") for i, shape in enumerate(shapes)]
    optimizer = LISTED[kind]()
    getattr(optimizer, "inner_optimizer", optimizer).exclude_from_weight_decay([weights[3]])
    optimizer.build(weights)
    return optimizer, weights


def stepped(kind):
    optimizer, weights = built(kind)
    getattr(optimizer, "inner_optimizer", optimizer).total_steps = 9
    for step in range(5):
        optimizer.apply(
            [keras.ops.full(w.shape, i + step / 9) for i, w in enumerate(weights)], weights
        )
    return optimizer
