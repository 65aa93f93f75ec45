"""Each optimizer in plain float64 NumPy, from the papers' equations. It shares no code with ours.

A rule takes one weight's slots `s`, its gradient `g`, the update's number `t` (from 1) and the
share of the horizon that has passed, and returns the change to the weight.
"""

from collections import defaultdict
from functools import partial

import numpy as np


def demon(initial, final, delay, progress):
    p = min(max((1 - progress) / (1 - delay), 0), 1)
    odds = p * initial / (1 - initial) + (1 - p) * final / (1 - final)
    return odds / (1 + odds)


def sgd(s, g, t, progress, learning_rate, momentum=0.0, nesterov=False):
    s["v"] = momentum * s["v"] - learning_rate * g
    return momentum * s["v"] - learning_rate * g if nesterov else s["v"]


def demon_sgd(s, g, t, progress, learning_rate, momentum=0.9, delay=0, final_momentum=0, **rest):
    beta = demon(momentum, final_momentum, delay, progress)
    return sgd(s, g, t, progress, learning_rate, beta, **rest)


def adam(
    s, g, t, progress, learning_rate, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False, power=1
):
    s["m"] += (1 - beta_1) * (g - s["m"])
    s["s"] += (1 - beta_2) * (g**2 - s["s"])
    s["top"] = np.maximum(s["top"], s["s"]) if amsgrad else s["s"]
    rate = learning_rate * np.sqrt(1 - beta_2**t) / (1 - beta_1**t)
    return -rate * s["m"] / (np.sqrt(s["top"]) + epsilon) ** power


def radam(s, g, t, progress, learning_rate, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    s["m"] += (1 - beta_1) * (g - s["m"])
    s["s"] += (1 - beta_2) * (g**2 - s["s"])
    longest = 2 / (1 - beta_2) - 1
    r, step = longest - 2 * t * beta_2**t / (1 - beta_2**t), s["m"] / (1 - beta_1**t)
    if r >= 5:
        step = step * np.sqrt((r - 4) * (r - 2) * longest / ((longest - 4) * (longest - 2) * r))
        step = step / (np.sqrt(s["s"] / (1 - beta_2**t)) + epsilon)
    return -learning_rate * step


def schedule_free(
    s, g, t, progress, learning_rate, beta_1=0.9, beta_2=0.999, epsilon=1e-8, warmup_steps=0, *,
    y, shrinkage, rates,
):  # fmt: skip
    """y may have been constrained or overwritten since, and x and z then move with it."""
    x = y + s["x less y"]
    z = (y - beta_1 * x) / (1 - beta_1)
    ramps = np.minimum(np.arange(1, t + 1) / max(warmup_steps, 1), 1)
    shares = np.maximum.accumulate(ramps * rates) ** 2
    s["s"] += (1 - beta_2) * (g**2 - s["s"])
    step = learning_rate * g / (np.sqrt(s["s"] / (1 - beta_2**t)) + epsilon) + shrinkage * y
    z = z - ramps[-1] * step
    x = x + shares[-1] / shares.sum() * (z - x)
    s["x less y"] = (1 - beta_1) * (x - z)
    return beta_1 * x + (1 - beta_1) * z - y


def padam(s, g, t, progress, learning_rate, beta_1=0.9, partial=0.125, epsilon=1e-8):
    return adam(s, g, t, progress, learning_rate, beta_1, 0.999, epsilon, True, 2 * partial)


def demon_adam(
    s, g, t, progress, learning_rate, beta_1=0.9, beta_2=0.999, epsilon=1e-8, delay=0,
    final_beta_1=0, bias_correction=True, amsgrad=False,
):  # fmt: skip
    s["m"] = g + demon(beta_1, final_beta_1, delay, progress) * s["m"]
    s["s"] += (1 - beta_2) * (g**2 - s["s"])
    s["top"] = np.maximum(s["top"], s["s"]) if amsgrad else s["s"]
    if bias_correction:
        return -learning_rate * s["m"] / (np.sqrt(s["top"] / (1 - beta_2**t)) + epsilon)
    return -learning_rate * s["m"] / np.sqrt(s["top"] + epsilon)


def qhm(s, g, t, progress, learning_rate, momentum=0.999, nu=0.7):
    s["m"] += (1 - momentum) * (g - s["m"])
    return -learning_rate * ((1 - nu) * g + nu * s["m"])


def qhadam(
    s, g, t, progress, learning_rate, beta_1=0.9, beta_2=0.999, nu_1=0.7, nu_2=1, epsilon=1e-8
):
    s["m"] += (1 - beta_1) * (g - s["m"])
    s["s"] += (1 - beta_2) * (g**2 - s["s"])
    top = (1 - nu_1) * g + nu_1 * s["m"] / (1 - beta_1**t)
    bottom = np.sqrt((1 - nu_2) * g**2 + nu_2 * s["s"] / (1 - beta_2**t)) + epsilon
    return -learning_rate * top / bottom


def aggmo(s, g, t, progress, learning_rate, betas=(0, 0.9, 0.99)):
    for i, beta in enumerate(betas):
        s[i] = beta * s[i] + g
    return -learning_rate * np.mean([s[i] for i in range(len(betas))], axis=0)


def adagrad(s, g, t, progress, learning_rate, initial_accumulator_value=0.1, epsilon=1e-7):
    s["s"] += g**2
    return -learning_rate * g / np.sqrt(initial_accumulator_value + s["s"] + epsilon)


def rmsprop(s, g, t, progress, learning_rate, rho=0.9, momentum=0, epsilon=1e-7, centered=False):
    s["s"] += (1 - rho) * (g**2 - s["s"])
    s["m"] += (1 - rho) * (g - s["m"]) * centered
    s["v"] = momentum * s["v"] + learning_rate * g / np.sqrt(s["s"] - s["m"] ** 2 + epsilon)
    return -s["v"]


def as_matrix(g, longest):
    """A bare tensor's last axis is its outputs."""
    matrix = g.reshape(-1, g.shape[-1]) if g.ndim > 1 else None
    return matrix if matrix is not None and 1 < min(matrix.shape) <= longest else None


def orthogonalised(x, steps=5):
    """The iteration, on the singular values themselves."""
    u, values, v = np.linalg.svd(x / (np.linalg.norm(x) + 1e-7), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return u * values @ v


def muon(s, g, t, progress, learning_rate, momentum=0.95, nesterov=True, ns_steps=5):
    if (matrix := as_matrix(g, 1024)) is None:
        return adam(s, g, t, progress, learning_rate)
    s["m"] = matrix + momentum * s["m"]
    direction = orthogonalised(matrix + momentum * s["m"] if nesterov else s["m"], ns_steps)
    return -learning_rate * 0.2 * max(matrix.shape) ** 0.5 * direction.reshape(g.shape)


def demon_muon(s, g, t, progress, learning_rate, beta_1=0.9, **rest):
    if as_matrix(g, 1024) is None:
        return demon_adam(s, g, t, progress, learning_rate, beta_1, **rest)
    beta = demon(beta_1, rest.get("final_beta_1", 0), rest.get("delay", 0), progress)
    return muon(s, g, t, progress, learning_rate / (1 - beta), beta)


def soap(inner, s, g, t, progress, max_precondition_dim, precondition_frequency, **arguments):
    """The momentum is stored as the weight is, and turned for each step."""
    shape, matrix = g.shape, as_matrix(g, max_precondition_dim)
    if matrix is None:
        return inner(s, g, t, progress, **arguments)
    sides = [side for side in (0, 1) if matrix.shape[side] <= max_precondition_dim]
    refreshes = t > 1 and (t - 1) % precondition_frequency == 0

    def bases():
        return [s.get(f"basis{side}", np.eye(size)) for side, size in enumerate(matrix.shape)]

    p, q = bases()
    change = zero = 0 * matrix
    if t > 1:
        s["m"] = p.T @ (s["m"] + zero) @ q
        change = p @ inner(s, p.T @ matrix @ q, t - 1, progress, **arguments) @ q.T
        s["m"] = p @ s["m"] @ q.T
    for side in sides:
        gram, old = (matrix @ matrix.T, p) if side == 0 else (matrix.T @ matrix, q)
        s[f"gram{side}"] += (1 - arguments["beta_2"]) * (gram - s[f"gram{side}"])
        gram = s[f"gram{side}"]
        if t == 1:
            s[f"basis{side}"] = np.linalg.eigh(gram)[1][:, ::-1]
        elif refreshes:
            order = np.argsort(-np.diag(old.T @ gram @ old))
            s["s"], s["top"] = (np.take(s[name], order, side) for name in ("s", "top"))
            s[f"basis{side}"] = np.linalg.qr(gram @ old[:, order])[0]
    if refreshes:
        p, q = bases()
        beta = arguments.get("beta_1", 0.9)
        if inner is adam:
            steady = 1 - beta ** (t - 1)
        else:
            ends = beta, arguments.get("final_beta_1", 0), arguments.get("delay", 0)
            steady = 1 / (1 - demon(*ends, progress))
        most = 3 * steady * np.sqrt(s["s"] / (1 - arguments["beta_2"] ** (t - 1)))
        s["m"] = p @ np.clip(p.T @ s["m"] @ q, -most, most) @ q.T
    return change.reshape(shape)


# A long side has repeated eigenvalues, and then an arbitrary basis that no reference can follow.
COMPARABLE_SOAP = {"max_precondition_dim": 3, "precondition_frequency": 3}
_SOAP = COMPARABLE_SOAP | {"beta_1": 0.95, "beta_2": 0.95, "epsilon": 1e-8, "weight_decay": 0.01}
_DEMON_SOAP = COMPARABLE_SOAP | {"beta_2": 0.95, "warm_up": 20}


class YellowFinTuner:
    """Algorithms 1 to 4 of the paper, with the cubic solved numerically."""

    def __init__(self, learning_rate, momentum=0.0, beta=0.999, window=20):
        self.rate, self.momentum, self.beta, self.window = learning_rate, momentum, beta, window
        self.sums, self.squares = defaultdict(float), []

    def tune(self, gradients, t):
        def mean(name, value):
            self.sums[name] += (1 - self.beta) * (value - self.sums[name])
            return self.sums[name] / (1 - self.beta**t)

        self.squares.append(sum(np.sum(g**2) for g in gradients.values()))
        recent = self.squares[-self.window :]
        low = np.exp(mean("low", np.log(min(recent))))
        high = np.exp(mean("high", np.log(max(recent))))
        square = mean("square", recent[-1])
        variance = square - sum(np.sum(mean(i, g) ** 2) for i, g in gradients.items())
        distance = mean("distance", mean("norm", np.sqrt(recent[-1])) / square)
        if t > 1:
            x = np.polynomial.Polynomial([0, 1])
            roots = (x**2 * distance**2 + (1 - x) ** 4 * variance / low**2).deriv().roots()
            best = roots[np.argmin(np.abs(roots.imag))].real
            spread = np.sqrt(high / low)
            momentum = max(best**2, ((spread - 1) / (spread + 1)) ** 2)
            self.momentum += (1 - self.beta) * (momentum - self.momentum)
            self.rate += (1 - self.beta) * ((1 - np.sqrt(momentum)) ** 2 / low - self.rate)
        return {"learning_rate": self.rate, "momentum": self.momentum}


# The rule, and the defaults that go with each name.
RULES = {
    "adagrad": (adagrad, {}),
    "adam": (adam, {}),
    "adamw": (adam, {"weight_decay": 0.004}),
    "aggmo": (aggmo, {}),
    "amsgrad": (adam, {"amsgrad": True}),
    "demon-adam": (demon_adam, {}),
    "demon-muon": (demon_muon, {"beta_2": 0.99, "delay": 0.5, "warm_up": 20}),
    "demon-soap": (partial(soap, demon_adam), _DEMON_SOAP),
    "muon": (muon, {"weight_decay": 0.004}),
    "soap": (partial(soap, adam), _SOAP),
    "demon-sgd": (demon_sgd, {}),
    "lazy-adam": (adam, {}),
    "padam": (padam, {}),
    "qhadam": (qhadam, {}),
    "qhm": (qhm, {}),
    "radam": (radam, {}),
    "rmsprop": (rmsprop, {}),
    "schedule-free-adamw": (schedule_free, {}),
    "sgd": (sgd, {}),
    "sgdm": (sgd, {"momentum": 0.9}),
    "sgdw": (sgd, {"weight_decay": 0.004}),
    "yellowfin": (sgd, {}),
}
SHARED = {
    "total_steps": 1,
    "warm_up": 1,
    "weight_decay": 0,
    "scale_weight_decay": True,
    "clipnorm": None,
    "clipvalue": None,
    "global_clipnorm": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": 1,
    "gradient_accumulation_steps": 1,
}


def clip(gradients, options):
    if limit := options["clipvalue"]:
        return {i: np.clip(g, -limit, limit) for i, g in gradients.items()}
    if limit := options["clipnorm"]:
        return {i: g * limit / max(np.linalg.norm(g), limit) for i, g in gradients.items()}
    if limit := options["global_clipnorm"]:
        norm = np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
        return {i: g * limit / max(norm, limit) for i, g in gradients.items()}
    return gradients


def trajectory(
    name, weights, batches, undecayed=(), constraints=None, multipliers=None, **arguments
):
    """The weights after each batch of gradients. An argument may be a function of the step."""
    rule, defaults = RULES[name]
    arguments = defaults | arguments
    options = {key: arguments.pop(key, default) for key, default in SHARED.items()}
    tuner = YellowFinTuner(**arguments) if name == "yellowfin" else None
    weights = [np.array(weight, "float64") for weight in weights]
    slots = [defaultdict(float) for _ in weights]
    window, pending, averages = options["gradient_accumulation_steps"], defaultdict(float), None
    rates = []
    for call, batch in enumerate(batches):
        given = [i for i, g in enumerate(batch) if g is not None]
        for i in given:
            pending[i] += np.array(batch[i], "float64") / options["loss_scale_factor"] / window
        if (call + 1) % window:
            yield list(weights)
            continue
        # Accumulated batches are one batch, which comes when the first of them does.
        gradients, t = clip({i: pending[i] for i in given}, options), (call + 1) // window
        pending.clear()
        first = call + 1 - window
        now = {key: x(first) if callable(x) else x for key, x in arguments.items()}
        now = tuner.tune(gradients, t) if tuner else now
        now["learning_rate"] *= min(t / options["warm_up"], 1)
        decay = options["weight_decay"]
        decay = decay(first) if callable(decay) else decay
        rates.append(now["learning_rate"])
        for i, g in gradients.items():
            own = now | {"learning_rate": now["learning_rate"] * (multipliers or {}).get(i, 1)}
            before = {"w": weights[i], **{key: np.copy(x) for key, x in slots[i].items()}}
            rate = own["learning_rate"] if options["scale_weight_decay"] else 1
            shrinkage = decay * rate * (i not in undecayed)
            if rule is schedule_free:
                own |= {"y": weights[i], "shrinkage": shrinkage, "rates": rates}
            else:
                weights[i] = weights[i] * (1 - shrinkage)
            weights[i] = weights[i] + rule(slots[i], g, t, first / options["total_steps"], **own)
            if name == "lazy-adam":
                busy = np.any(g != 0, axis=tuple(range(1, g.ndim)), keepdims=True)
                weights[i] = np.where(busy, weights[i], before["w"])
                slots[i] |= {k: np.where(busy, x, before.get(k, 0)) for k, x in slots[i].items()}
        if options["use_ema"]:
            keep = options["ema_momentum"] if t > 1 else 0
            pairs = zip(averages or weights, weights, strict=True)
            averages = [keep * average + (1 - keep) * weight for average, weight in pairs]
            every = options["ema_overwrite_frequency"]
            if every and t % every == 0:
                weights = list(averages)
        for i, constraint in (constraints or {}).items():
            weights[i] = constraint(weights[i])
        yield list(weights)
