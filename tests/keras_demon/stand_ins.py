"""Small rules that use each part of the contract, each with a twin in NumPy. None has a name for
`keras_demon.get`. A twin takes a weight, its gradient and its slots, and returns the new weight."""

import dataclasses

import keras
import numpy as np
from keras import ops

import keras_demon
from keras_demon import Rule, Slot

saveable = keras.saving.register_keras_serializable("stand_ins")


@saveable
class Lars(keras_demon.Optimizer):
    """Sees whole tensors, and says nothing about it."""

    def rule(self, w, g, slots, h):
        return w - h.learning_rate * g * ops.sqrt(ops.sum(w * w) / ops.sum(g * g)), {}

    @staticmethod
    def twin(w, g, s, t, rate, decay):
        w = w * (1 - rate * decay)
        return w - rate * g * np.linalg.norm(w) / np.linalg.norm(g)


@dataclasses.dataclass(frozen=True)
class _Whitening(Rule):
    columns: int

    def slots(self):
        square = lambda shape: (shape[1], shape[1])  # noqa: E731
        return {"gram": Slot(0.0, square), "inverse": Slot(lambda _: ops.eye(self.columns), square)}

    def rule(self, w, g, slots, h):
        gram = slots["gram"] + ops.matmul(ops.transpose(g), g) / 100
        invert = lambda: ops.inv(gram + ops.eye(self.columns))  # noqa: E731
        inverse = h.every(3, invert, slots["inverse"])
        return w - h.learning_rate * ops.matmul(g, inverse), {"gram": gram, "inverse": inverse}


@saveable
class Whitened(keras_demon.Optimizer):
    """As SOAP: slots of other shapes, a periodic refresh, and a fallback for other weights."""

    elementwise = True

    def rule_for(self, weight):
        return (
            _Whitening(weight.shape[1]) if len(weight.shape) == 2 and weight.shape[1] > 1 else self
        )

    def slots(self):
        return {"sum": 0.0}

    def rule(self, w, g, slots, h):
        total = g + slots["sum"] / 2
        return w - h.learning_rate * total, {"sum": total}

    @staticmethod
    def twin(w, g, s, t, rate, decay):
        w = w * (1 - rate * decay)
        if w.ndim != 2 or w.shape[1] == 1:
            s["sum"] = g + s.get("sum", 0) / 2
            return w - rate * s["sum"]
        s["gram"], one = s.get("gram", 0) + g.T @ g / 100, np.eye(w.shape[1])
        if t % 3 == 0:
            s["inverse"] = np.linalg.inv(s["gram"] + one)
        return w - rate * g @ s.get("inverse", one)


@saveable
class Averaging(keras_demon.Optimizer):
    """As Schedule-Free: slots that start from the weight, its own decay, and evaluation weights."""

    elementwise = True
    owns_weight_decay = True

    def slots(self):
        return {"z": Slot(lambda w: w), "x": Slot(lambda w: w)}

    def rule(self, w, g, slots, h):
        z = slots["z"] - h.learning_rate * g - h.shrinkage * w
        x = slots["x"] + (z - slots["x"]) / h.step
        return 0.75 * x + 0.25 * z, {"z": z, "x": x}

    def evaluation_weight(self, w, slots, h):
        return slots["x"]

    @staticmethod
    def twin(w, g, s, t, rate, decay):
        s["z"] = s.get("z", w) - rate * (g + decay * w)
        s["x"] = (s.get("x", w) * (t - 1) + s["z"]) / t
        return 0.75 * s["x"] + 0.25 * s["z"]


@dataclasses.dataclass(frozen=True)
class _LookingAhead(Rule):
    inner: Rule
    elementwise = property(lambda self: self.inner.elementwise)

    def slots(self):
        return {**self.inner.slots(), "slow": Slot(lambda w: w)}

    def rule(self, w, g, slots, h):
        w, new = self.inner.rule(w, g, {n: x for n, x in slots.items() if n != "slow"}, h)
        w, slow = h.every(2, lambda: ((w + slots["slow"]) / 2,) * 2, (w, slots["slow"]))
        return w, new | {"slow": slow}


@saveable
class Lookahead(Whitened):
    """Wraps whichever rule a weight has."""

    elementwise = True

    def rule_for(self, weight):
        return _LookingAhead(super().rule_for(weight))

    @staticmethod
    def twin(w, g, s, t, rate, decay):
        s.setdefault("slow", w)
        w = Whitened.twin(w, g, s, t, rate, decay)
        if t % 2 == 0:
            w = s["slow"] = (w + s["slow"]) / 2
        return w


@saveable
class Lazy(keras_demon.Optimizer):
    """As LazyAdam: momentum in the rows that have a gradient."""

    elementwise = True
    skips_idle_rows = True
    slots, rule = Whitened.slots, Whitened.rule

    @staticmethod
    def twin(w, g, s, t, rate, decay):
        busy = (g != 0).any(axis=tuple(range(1, g.ndim)), keepdims=True)
        s["sum"] = np.where(busy, g + s.get("sum", 0) / 2, s.get("sum", 0))
        return np.where(busy, w * (1 - rate * decay) - rate * s["sum"], w)


ALL = [Lars, Whitened, Averaging, Lookahead, Lazy]


def trajectory(cls, weights, batches, rates, decays):
    """The weights and slots after each batch. There is a rate and a decay for each weight."""
    weights, slots = [np.array(w, "float64") for w in weights], [{} for _ in weights]
    for t, batch in enumerate(batches, 1):
        for i, g in enumerate(batch):
            if g is not None:
                g = np.array(g, "float64")
                weights[i] = cls.twin(weights[i], g, slots[i], t, rates[i], decays[i])
        yield list(weights), [dict(own) for own in slots]
