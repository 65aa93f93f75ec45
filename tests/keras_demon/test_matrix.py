"""SOAP and Muon: against other libraries, by their properties, and on each kind of layer."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_demon
from tests.keras_demon import reference
from tests.keras_demon.support import (
    arrays,
    assert_close,
    gradient_batches,
    numbers,
    run,
    variables,
)

pytestmark = pytest.mark.every_backend


def rotation(generator, size):
    return np.linalg.qr(generator.normal(size=(size, size)))[0]


def well_conditioned(count, size=6):
    """Square gradients whose singular values lie well apart."""
    generator = np.random.default_rng(0)
    mean = rotation(generator, size) * np.arange(1, size + 1) @ rotation(generator, size)
    noise = generator.normal(0, 0.3, (count, 2, size, size))
    return [list(batch) for batch in (mean + noise).astype("float32")]


@pytest.mark.slow_on("jax")
def test_muon_tracks_keras_on_matrices_and_vectors():
    shapes = [(12, 12), (12, 12), (5, 40), (40, 5), (9, 7), (7,)]
    start, batches = arrays(0, shapes), gradient_batches(8, shapes)
    theirs = run(keras.optimizers.Muon(0.01), variables(start), batches)
    assert_close(run(keras_demon.Muon(0.01), variables(start), batches), theirs, 2e-5)


@pytest.mark.backend("jax")
def test_muon_tracks_optax():
    import optax

    shapes = [(5, 40), (9, 7)]
    weights, batches = arrays(0, shapes), gradient_batches(8, shapes)
    ours = list(run(keras_demon.Muon(0.01, nesterov=False), variables(weights), batches))
    theirs = optax.contrib.muon(0.01, nesterov=False, consistent_rms=0.2, weight_decay=0.004)
    state = theirs.init(weights)
    for batch, actual in zip(batches, ours, strict=True):
        changes, state = theirs.update(batch, state, weights)
        weights = optax.apply_updates(weights, changes)
        assert_close(actual, weights, 2e-5)


@pytest.mark.backend("torch")
def test_soap_tracks_pytorch_optimizer_through_refreshes():
    import pytorch_optimizer
    import torch

    start, batches = arrays(0, [(6, 6)] * 2), well_conditioned(35)
    ours = list(run(keras_demon.SOAP(), variables(start), batches))
    weights = [torch.nn.Parameter(torch.tensor(x)) for x in start]
    theirs = pytorch_optimizer.SOAP(weights)
    for batch, actual in zip(batches, ours, strict=True):
        for weight, gradient in zip(weights, batch, strict=True):
            weight.grad = torch.tensor(gradient)
        theirs.step()
        assert_close(actual, [x.detach().numpy() for x in weights], 1e-4)


def test_demon_soap_matches_the_reference_on_both_sides():
    start, batches = arrays(0, [(6, 6)] * 2), well_conditioned(25)
    arguments = {"learning_rate": 1e-3, "total_steps": 25, "precondition_frequency": 10}
    arguments["max_precondition_dim"] = 6
    ours = run(keras_demon.DemonSOAP(**arguments), variables(start), batches)
    assert_close(ours, reference.trajectory("demon-soap", start, batches, **arguments), 5e-5)


@pytest.mark.slow_on("jax")
def test_soaps_bases_stay_orthogonal_and_find_the_eigenvectors_at_any_shape():
    shapes = [(3, 9), (9, 3), (2, 2, 5)]
    weights, batch = variables(arrays(0, shapes)), arrays(1, shapes)
    optimizer = keras_demon.SOAP(precondition_frequency=1)
    list(run(optimizer, weights, [[0 * g for g in batch]] * 2 + [batch] * 60))
    for weight, g in zip(weights, batch, strict=True):
        slots, g = optimizer.slots_of(weight), g.reshape(-1, g.shape[-1])
        p, q = slots["left_basis"], slots["right_basis"]
        assert_close([p.T @ p, q.T @ q], [np.eye(len(p)), np.eye(len(q))])
        expected = np.zeros(g.shape)
        np.fill_diagonal(expected, np.linalg.svd(g)[1])
        assert_close([abs(p.T @ g @ q)], [expected], 1e-3)


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize(("kind", "rate"), [(keras_demon.SOAP, 1.0), (keras_demon.DemonSOAP, 0.1)])
def test_units_that_sleep_and_wake_make_no_long_step(kind, rate):
    """At these rates, a gradient that never changes moves each number by 1."""
    generator, batches = np.random.default_rng(0), []
    for step in range(120):
        if step % 7 == 0:
            inputs, outputs = generator.random((2, 24)) < [[0.5], [0.1]]
        x, error = generator.normal(size=(2, 4, 24))
        batches.append([np.float32((x * inputs).T @ (error * outputs))])
    optimizer = kind(rate, weight_decay=None, total_steps=10**6)
    steps = np.diff(list(run(optimizer, variables(arrays(0, [(24, 24)])), batches)), axis=0)
    assert 0.1 < np.sqrt(np.mean(steps**2, axis=(1, 2, 3))).max() < 1


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("kind", [keras_demon.DemonSOAP, keras_demon.DemonMuon])
def test_a_huge_gradient_leaves_a_matrix_finite_and_nan_raises_nothing(kind):
    shapes = [(5, 12)]
    weights, optimizer = variables(arrays(0, shapes)), kind(total_steps=30)
    batches = [[np.sign(g) * np.float32(3e38)] for (g,) in gradient_batches(25, shapes)]
    assert np.isfinite(list(run(optimizer, weights, batches))).all()
    optimizer.reset()
    *_, last = run(optimizer, weights, [[np.full(shapes[0], np.nan, "float32")]] * 25)
    assert np.isnan(last).all()


def with_lora(layer, shape):
    layer.build(shape)
    layer.enable_lora(2)
    return layer


@pytest.mark.slow_on("jax", "tensorflow")
@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (lambda: layers.Dense(4), (5,), [(5, 4), None]),
        (lambda: layers.Dense(1), (5,), [None, None]),
        (lambda: layers.Conv1D(4, 3), (9, 5), [(15, 4), None]),
        (lambda: layers.Conv2D(4, 3), (9, 9, 5), [(45, 4), None]),
        (lambda: layers.Conv2DTranspose(4, 3), (9, 9, 5), [(36, 5), None]),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (9, 9, 5), [(9, 10), None]),
        (lambda: layers.SeparableConv1D(4, 3), (9, 5), [(3, 5), (5, 4), None]),
        (lambda: layers.GRU(4), (9, 5), [(5, 12), (4, 12), None]),
        (lambda: layers.Embedding(7, 4), (9,), [None]),
        (lambda: layers.LayerNormalization([1, 2]), (9, 5), [None, None]),
        (lambda: layers.EinsumDense("...d,ndh->...nh", (2, 3)), (5,), [(5, 6)]),
        (lambda: layers.EinsumDense("bed,edh->beh", (9, 3)), (9, 5), [(9, 5, 3)]),
        (lambda: with_lora(layers.Dense(4), (1, 5)), (5,), [None, (5, 2), (2, 4)]),
    ],
)
def test_each_kind_of_kernel_is_the_matrix_of_its_map(make, shape, expected):
    model = keras.Sequential([keras.Input(shape), make()])
    assert keras_demon.SOAP().matrix_shapes(model.trainable_weights) == expected


def attention_model():
    x = keras.Input((3, 4))
    attended = layers.MultiHeadAttention(2, 5, name="mix")(x, x)
    return keras.Model(x, layers.Dense(6, name="head")(attended))


def test_attention_the_output_layer_and_overrides():
    weights = attention_model().trainable_weights
    attention = [(4, 10), None] * 3 + [(10, 4), None]
    assert keras_demon.DemonSOAP().matrix_shapes(weights) == [*attention, (4, 6), None]
    assert keras_demon.DemonMuon().matrix_shapes(weights) == [*attention, None, None]
    chosen = keras_demon.Muon(matrices={"head": 1, "key/kernel": 2}, exclude_layers=["query"])
    chosen = keras_demon.Muon.from_config(chosen.get_config())
    assert chosen.matrix_shapes(weights)[::2] == [None, (8, 5), (4, 10), (10, 4), (4, 6)]
    with pytest.raises(ValueError, match=r"'haed'.*mix/query/kernel"):
        keras_demon.Muon(matrices={"haed": 1}).build(weights)
    with pytest.raises(ValueError, match=r"matrices=\['head'\]"):
        keras_demon.Muon(matrices=["head"])


def test_an_einsum_kernel_is_updated_as_its_matrix_alone_and_in_a_stack():
    made = [layers.EinsumDense("bd,ndh->bnh", (2, 3)) for _ in range(2)]
    made.append(layers.EinsumDense("bnd,ndh->bnh", (2, 3)))
    for layer, shape in zip(made, [(1, 5), (1, 5), (1, 2, 5)], strict=True):
        layer.build(shape)
    output_layer = keras.Variable(0.0, name="kernel")
    weights = [*(layer.trainable_weights[0] for layer in made), output_layer]
    start, batch = numbers(weights), arrays(1, [(2, 5, 3)] * 3 + [()])
    (ours,) = run(keras_demon.Muon(1.0, weight_decay=None), weights, [batch])
    whole = (reference.orthogonalised(np.hstack(g)) * 6**0.5 for g in batch[:2])
    steps = [np.stack(np.hsplit(x, 2)) for x in whole]
    steps.append(np.stack([reference.orthogonalised(g) * 5**0.5 for g in batch[2]]))
    assert_close(ours[:3], [w - 0.2 * x for w, x in zip(start, steps, strict=False)], 1e-4)


def test_a_long_side_has_no_slots_and_a_matrix_with_two_falls_back():
    weights = variables(arrays(0, [(40, 3), (40, 20)]))
    optimizer = keras_demon.SOAP(max_precondition_dim=10)
    optimizer.build(weights)
    one_sided, neither = ({n: x.shape for n, x in optimizer.slots_of(w).items()} for w in weights)
    moments = dict.fromkeys(["momentum", "square"], (40, 3))
    assert one_sided == moments | {"right_gram": (3, 3), "right_basis": (3, 3)}
    assert neither == dict.fromkeys(moments, (40, 20))


def test_from_keras_converts_to_the_matrix_rules():
    twin = keras_demon.from_keras(keras.optimizers.AdamW(1e-2, 0.01), to="demon-soap")
    assert isinstance(twin, keras_demon.DemonSOAP)
    assert (twin.current_values()["learning_rate"], twin.weight_decay) == (1e-3, 0.1)
