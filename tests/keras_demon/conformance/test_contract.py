"""What a rule may say, on stand-ins, and whether each real rule's claims are true."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_demon
from keras_demon import Slot
from keras_demon.rule import Values, rests
from keras_demon.saving import read_state, write_state
from tests import gpu_probes
from tests.keras_demon import stand_ins
from tests.keras_demon.support import (
    BACKEND,
    SHAPES,
    arrays,
    as_sparse,
    assert_close,
    every_name,
    fit,
    gradient_batches,
    numbers,
    run,
    small_model,
    tensors,
    variables,
)

pytestmark = pytest.mark.every_backend
every_stand_in = pytest.mark.parametrize("cls", stand_ins.ALL)
# With enough that are not matrices to be packed under a rule that treats matrices apart.
MIXED = [*SHAPES, (2,), (3,)]


def expected(cls, start, batches, rates=None, decays=None):
    rates, decays = rates or [0.1] * len(start), decays or [0] * len(start)
    return [weights for weights, _ in stand_ins.trajectory(cls, start, batches, rates, decays)]


@every_stand_in
@pytest.mark.parametrize("multiplied", [False, True])
@pytest.mark.long("tensorflow", "jax")
def test_steps_with_weight_decay_idle_rows_and_missing_gradients(cls, multiplied):
    start, batches = arrays(0, MIXED), gradient_batches(6, MIXED)
    batches[0][4] = None  # Its slots must start at its own first step.
    batches[2][10][5:] = 0
    weights, rates, decays = variables(arrays(9, MIXED)), [0.1] * 13, [0.5] * 10 + [0, 0.5, 0.5]
    optimizer = cls(0.1, weight_decay=0.5, exclude_from_weight_decay=["w10"])
    if multiplied:
        optimizer.set_rate_multipliers({"w[03]$": 0.5})
        rates[0] = rates[3] = 0.05
    optimizer.build(weights)
    for weight, value in zip(weights, start, strict=True):
        weight.assign(value)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        ours = list(run(optimizer, weights, batches))
    assert_close(ours, expected(cls, start, batches, rates, decays))
    packs = cls in (stand_ins.Whitened, stand_ins.Averaging, stand_ins.Lookahead) and not multiplied
    assert any(block.is_packed for block in optimizer.state.blocks) == packs


@pytest.mark.parametrize("shapes", [[(8, 8)] * 8, [(1024, 1024)]], ids=["many", "large"])
def test_a_rule_with_a_norm_is_neither_packed_nor_cut(shapes):
    start = [x * np.geomspace(0.1, 9, len(x), dtype="float32")[:, None] for x in arrays(0, shapes)]
    batches = gradient_batches(1, shapes)
    ours = run(stand_ins.Lars(0.1), variables(start), batches)
    assert_close(ours, expected(stand_ins.Lars, start, batches), 1e-4)


@every_stand_in
def test_sparse_gradients_equal_dense_ones(cls):
    shapes, rows = [(1100, 4)], [[0, 7, 7], [7, 9, 3], [5, 5, 5]]
    batches, weights, optimizer = [], variables(arrays(0, shapes)), cls(0.1, weight_decay=0.5)
    for step, own in enumerate(map(np.array, rows)):
        (slices,), dense = arrays(step, [(3, 4)]), np.zeros(shapes[0])
        np.add.at(dense, own, slices)
        batches.append([dense])
        optimizer.apply([as_sparse(own, slices, shapes[0])], weights)
    assert_close(numbers(weights), expected(cls, arrays(0, shapes), batches, decays=[0.5])[-1])


@pytest.mark.parametrize("cls", [stand_ins.Averaging, stand_ins.Lookahead])
def test_state_carries_over_and_reset_starts_from_the_weights_again(cls):
    batches, weights, first = gradient_batches(4, MIXED), variables(arrays(0, MIXED)), cls(0.1)
    first.build(weights)
    assert_close([first.slots_of(weights[1]).get("z", arrays(0)[1])], [arrays(0)[1]], 0)
    (middle,) = run(first, weights, batches[:1])
    second, copies = cls(0.1), variables([x.astype("float32") for x in middle])
    second.build(copies)
    write_state(second, read_state(first))
    assert_close(run(second, copies, batches[1:]), expected(cls, arrays(0, MIXED), batches)[1:])
    first.reset()
    assert_close(run(first, weights, batches), expected(cls, middle, batches))


def test_slots_of_other_shapes_survive_a_save(tmp_path):
    model = small_model()
    model.compile(stand_ins.Lookahead(0.1), "mse")
    fit(model, epochs=1)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.optimizer.slots_of(loaded.weights[0])["inverse"].shape == (3, 3)
    for each in (model, loaded):
        fit(each, epochs=1)
    assert_close(loaded.get_weights(), model.get_weights(), 1e-7)


@pytest.mark.backend("torch")
def test_periodic_work_is_done_only_when_due_and_without_a_read():
    optimizer, weights = stand_ins.Whitened(0.1), variables(arrays(0, [(3, 2)]))
    gradients, inverts = tensors(arrays(1, [(3, 2)])), []
    optimizer.apply(gradients, weights)
    for _ in range(4):
        with gpu_probes.torch_operations() as names, gpu_probes.host_reads() as reads:
            optimizer.apply(gradients, weights)
        inverts.append(any("inv" in name for name in names))
        assert not reads
    assert inverts == [False, True, False, False]


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("cls", [stand_ins.Averaging, stand_ins.Lookahead, stand_ins.Lazy])
def test_replicas_have_the_weights_of_one_device(cls):
    import tensorflow as tf

    from tests.keras_demon.distribution.training import mirrored

    strategy, shapes = mirrored(2), [(3, 2), (4,)]
    with strategy.scope():
        weights, optimizer = variables(arrays(0, shapes)), cls(0.1)
        optimizer.build(weights)
    step = tf.function(lambda batch: strategy.run(lambda: optimizer.apply([g / 2 for g in batch])))
    batches = gradient_batches(3, shapes)
    list(run(optimizer, weights, batches, step))

    def copies():
        return [list(map(np.array, strategy.experimental_local_results(w.value))) for w in weights]

    *_, (trained, slots) = stand_ins.trajectory(cls, arrays(0, shapes), batches, [0.1] * 2, [0] * 2)
    optimizer.finalize_variable_values(weights)
    assert_close(copies(), [[own.get("x", w)] * 2 for w, own in zip(trained, slots, strict=True)])
    optimizer.use_training_weights()
    assert_close(copies(), [[w, w] for w in trained])


# The claims.


def outputs(optimizer, w, g, slots):
    h = Values(**optimizer.hyperparameters.now())
    h.shrinkage, h.kept = 0.1, 0.7  # From the machinery, and from Schedule-Free's statistics.
    optimizer.prepare(h)
    named = dict(zip(optimizer.slots(), tensors(slots), strict=True))
    w, new = optimizer.rule(*tensors([w, g]), named, h)
    return [ops.convert_to_numpy(x) for x in (w, *(new[name] for name in named))]


def check_claims(optimizer):
    w, g, *slots = arrays(0, [(4, 6)] * (2 + len(optimizer.slots())))
    slots = list(map(abs, slots))
    if optimizer.elementwise:
        whole = outputs(optimizer, w, g, slots)
        for part in np.split(np.random.default_rng(0).permutation(24), [1, 8]):
            w_part, g_part, *others = (x.ravel()[part] for x in (w, g, *slots))
            assert_close(
                outputs(optimizer, w_part, g_part, others), [x.ravel()[part] for x in whole]
            )
    if rests(optimizer):
        assert_close(outputs(optimizer, w, 0 * g, slots), [w, *slots], tolerance=0)
    if optimizer.is_linear():
        (change,) = outputs(optimizer, 0 * w, g, [])
        assert_close(outputs(optimizer, w, 3 * g, []), [w + 3 * change])


@pytest.mark.backend("torch")
@every_name
def test_each_rules_claims_are_true(name):
    optimizer = keras_demon.get(name, learning_rate=0.5, total_steps=9)
    check_claims(optimizer)


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "claim",
    [
        {"elementwise": True, "rule": stand_ins.Lars.rule},
        {"elementwise": True, "rule": lambda _, w, g, s, h: (w - ops.flip(g, 0), {})},
        {"rests": lambda _: True, "rule": lambda _, w, g, s, h: (w / 2 - g, {})},
        {"is_linear": lambda _: True, "rule": lambda _, w, g, s, h: (w - g * g, {})},
    ],
)
def test_a_false_claim_is_caught(claim):
    with pytest.raises(AssertionError):
        check_claims(type("Liar", (keras_demon.Optimizer,), claim)(0.5))


def test_the_claim_is_inherited_only_with_all_the_equations():
    class OtherDefaults(keras_demon.Adam):
        def __init__(self):
            super().__init__(0.5)

    class Normalised:
        def direction(self, m, size, h):
            return m / ops.norm(size)

    class Mixed(Normalised, keras_demon.Adam):
        pass

    class Child(Mixed):
        pass

    assert [cls.elementwise for cls in (OtherDefaults, Mixed, Child)] == [True, False, False]
    assert all(keras_demon.get(name).elementwise for name in ("demon-sgd", "adamw", "padam"))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"slots": lambda _: {"a": 0.0}, "rule": lambda _, w, g, s, h: (w, {})},
            r"left out \['a'\]",
        ),
        ({"rule": lambda _, w, g, s, h: (ops.sum(w), {})}, r"shape \(\) for one of shape \(3,\)"),
        (
            {"elementwise": True, "slots": lambda _: {"a": Slot(0, lambda _: ())}},
            "shape of its own",
        ),
    ],
)
def test_a_broken_contract_is_named(members, message):
    weights = variables(arrays(0, [(3,)]))
    with pytest.raises(ValueError, match=message):
        type("Broken", (keras_demon.Optimizer,), members)(0.1).apply([ops.ones(3)], weights)
    assert_close(numbers(weights), arrays(0, [(3,)]), tolerance=0)


def test_a_slot_may_be_a_view_of_the_old_weight():
    class Remembering(keras_demon.Optimizer):
        def slots(self):
            return {"last": Slot(0.0, lambda shape: shape[::-1])}

        def rule(self, w, g, slots, h):
            return w - g, {"last": w.T if BACKEND == "torch" else ops.transpose(w)}

    optimizer, weights = Remembering(0.1), variables(arrays(0, [(3, 2)]))
    optimizer.apply([ops.ones((3, 2))], weights)
    assert_close([optimizer.slots_of(weights[0])["last"].T], arrays(0, [(3, 2)]), tolerance=0)
