"""Runs under tensorflow-addons' own Python: reads inputs.npz, and writes outputs.npz."""

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

inputs, outputs, stock = np.load("inputs.npz"), {}, tf.keras.optimizers.schedules

for kind, arguments in [
    ("SGDW", {"momentum": 0.9, "nesterov": True}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True}),
]:
    optimizer = getattr(tfa.optimizers, kind)(
        weight_decay=stock.PolynomialDecay(0.01, 80, end_learning_rate=0.0),
        learning_rate=stock.PiecewiseConstantDecay([49], [0.01, 0.001]),
        **arguments,
    )
    weight, path = tf.Variable(inputs["start"]), []
    for gradient in inputs["gradients"]:
        optimizer.apply_gradients([(tf.constant(gradient), weight)])
        path.append(weight.numpy())
    outputs[kind + "".join(arguments)] = path

legacy = tf.keras.optimizers.legacy
for name, optimizer in {
    "RAdam": tfa.optimizers.RectifiedAdam(0.01, beta_2=0.99, weight_decay=0.1, amsgrad=True),
    "warm-up": tfa.optimizers.RectifiedAdam(0.01, beta_2=0.99, total_steps=100, min_lr=1e-3),
    "LazyAdam": tfa.optimizers.LazyAdam(0.01),
    "Lookahead": tfa.optimizers.Lookahead(legacy.Adam(0.01), 4, 0.3),
    "SWA": tfa.optimizers.SWA(legacy.SGD(0.01, 0.9), 25, 7),
}.items():
    weight, path = tf.Variable(inputs["start"]), []
    for step, gradient in enumerate(map(tf.constant, inputs["gradients"])):
        if name == "LazyAdam":
            gradient = tf.IndexedSlices(gradient[:3], tf.constant([step % 5, 0, 0]), [5])
        optimizer.apply_gradients([(gradient, weight)])
        path.append(weight.numpy())
    if name == "SWA":
        optimizer.assign_average_vars([weight])
    outputs[name] = [*path, weight.numpy()]

# Keras 2 put a layer's name into those of its weights.
weights = [tf.Variable(1.0, name=name) for name in ("norm/gamma", "dense/kernel", "dense/bias")]
optimizer = tfa.optimizers.AdamW(0.25, exclude_from_weight_decay=["norm", "bias:0"])
optimizer.apply_gradients([(tf.constant(0.0), weight) for weight in weights])
outputs["excluded"] = [weight.numpy() for weight in weights]

for kind, arguments in [("Triangular", {}), ("Triangular2", {}), ("Exponential", {"gamma": 0.98})]:
    schedule = getattr(tfa.optimizers, f"{kind}CyclicalLearningRate")(0.1, 1.0, 12, **arguments)
    outputs[kind] = [schedule(step).numpy() for step in range(100)]

np.savez("outputs.npz", **outputs)
