"""Eager, graph and XLA give one result, and the compiler is really used."""

import keras
import pytest

import keras_demon
from tests.keras_demon import reference
from tests.keras_demon.support import (
    BACKEND,
    arrays,
    assert_close,
    every_class,
    fit,
    gradient_batches,
    numbers,
    run,
    small_model,
    tensors,
    variables,
)

ARGUMENTS = {"learning_rate": 0.01, "total_steps": 4, "weight_decay": 0.1}
BATCHES = gradient_batches(4)

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax


def expected(name):
    return list(reference.trajectory(name, arrays(0), BATCHES, **ARGUMENTS))


def xla_functions(graph):
    functions = graph.as_graph_def().library.function
    return [f for f in functions if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b]


@pytest.mark.backend("tensorflow")
@every_class
@pytest.mark.parametrize(
    ("outer", "inner"), [("eager", False), ("graph", False), ("graph", True), ("xla", "auto")]
)
def test_tensorflow_modes(name, outer, inner):
    weights = variables(arrays(0))
    optimizer = keras_demon.get(name, jit_compile=inner, **ARGUMENTS)

    def apply(gradients):
        optimizer.apply(gradients, weights)

    step = apply if outer == "eager" else tf.function(apply, jit_compile=outer == "xla")
    assert_close(run(optimizer, weights, BATCHES, step), expected(name))
    if outer == "graph":
        compiled = xla_functions(step.get_concrete_function(tensors(BATCHES[0])).graph)
        assert len(compiled) == int(inner)
        assert not inner or "AssignVariableOp" in {node.op for node in compiled[0].node_def}


@pytest.mark.backend("tensorflow")
@every_class
def test_large_weights_in_programs_of_their_own(name, monkeypatch):
    monkeypatch.setattr("keras_demon.update.blocks.APART_FROM", 10)
    shapes = [(4, 3), (4, 3), (2,), (4, 3), (20,)]
    weights, batches = variables(arrays(0, shapes)), gradient_batches(4, shapes)
    optimizer = keras_demon.get(name, **ARGUMENTS)
    optimizer.exclude_from_weight_decay([weights[3]])
    expected = reference.trajectory(name, arrays(0, shapes), batches, {3}, **ARGUMENTS)
    assert_close(run(optimizer, weights, batches), expected)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("where", ["eager loop", "fit"])
def test_xla_runs_by_default_where_the_step_is_not_compiled(where):
    class RefusedByXla(keras_demon.SGD):
        def rule(self, w, g, slots, h):
            return w - tf.strings.to_number(tf.strings.as_string(g)), {}

    def train(**arguments):
        if where == "fit":
            model = small_model()
            model.compile(RefusedByXla(**arguments), "mse", jit_compile=False)
            fit(model, epochs=1)
        else:
            RefusedByXla(**arguments).apply(tensors(BATCHES[0]), variables(arrays(0)))

    train(jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"XLA_[CG]PU_JIT"):
        train()


@pytest.mark.backend("tensorflow")
def test_plain_tf_variables_and_gradients_of_unknown_shape():
    weights = [tf.Variable(x) for x in arrays(0)]
    optimizer = keras_demon.DemonAdam(**ARGUMENTS)
    step = tf.function(
        lambda gradients: optimizer.apply(gradients, weights),
        input_signature=[[tf.TensorSpec(None)] * len(weights)],
    )
    assert_close(run(optimizer, weights, BATCHES, step), expected("demon-adam"))


@pytest.mark.backend("jax")
@every_class
def test_jax_stateless_apply_under_jit(name):
    weights, optimizer = variables(arrays(0)), keras_demon.get(name, **ARGUMENTS)
    optimizer.build(weights)
    values, state = arrays(0), [variable.value for variable in optimizer.variables]
    step = jax.jit(optimizer.stateless_apply)
    for batch in BATCHES:
        values, state = step(state, batch, values)
    assert_close(values, expected(name)[-1])
    assert_close(numbers(weights), arrays(0), tolerance=0)


@pytest.mark.backend("jax")
def test_jax_runs_several_rates_as_one_program():
    optimizer, rates = keras_demon.DemonAdam(**ARGUMENTS), [0.01, 0.1]
    optimizer.build(variables(arrays(0)))

    def step(rate):
        state = [rate if v is optimizer.learning_rate else v.value for v in optimizer.variables]
        return optimizer.stateless_apply(state, BATCHES[0], arrays(0))[0]

    moved = jax.vmap(step)(jax.numpy.array(rates))
    for i, rate in enumerate(rates):
        arguments = ARGUMENTS | {"learning_rate": rate}
        alone = next(reference.trajectory("demon-adam", arrays(0), BATCHES, **arguments))
        assert_close([x[i] for x in moved], alone)


@pytest.mark.backend("jax")
def test_jax_eager_loop_is_one_program_unless_told_otherwise():
    for jit_compile, programs in (("auto", True), (False, False)):
        weights = variables(arrays(0))
        optimizer = keras_demon.DemonAdam(jit_compile=jit_compile, **ARGUMENTS)
        optimizer.build(weights)
        state = [variable.value for variable in optimizer.variables]
        steps = jax.make_jaxpr(optimizer.stateless_apply)(state, BATCHES[0], arrays(0)).eqns
        assert (len(steps) == 1) == programs
        assert_close(run(optimizer, weights, BATCHES), expected("demon-adam"))


@pytest.mark.backend("torch")
def test_torch_updates_a_large_weight_in_chunks_and_leaves_stateless_inputs_alone():
    shapes = [(700, 800)]
    batches, weights = gradient_batches(2, shapes), variables(arrays(0, shapes))
    first, second = reference.trajectory("demon-adam", arrays(0, shapes), batches, **ARGUMENTS)
    optimizer = keras_demon.DemonAdam(**ARGUMENTS)
    assert_close(run(optimizer, weights, batches[:1]), [first])
    state, values = ([x.value for x in group] for group in (optimizer.variables, weights))
    moved, _ = optimizer.stateless_apply(state, tensors(batches[1]), values)
    assert_close(map(keras.ops.convert_to_numpy, moved), second)
    assert_close(numbers(weights), first)


@pytest.mark.slow
@pytest.mark.backend("torch")
@pytest.mark.parametrize("whole_step", [False, True])
def test_torch_compile(whole_step):
    def train(compiled):
        model = small_model()
        optimizer = keras_demon.DemonAdam(1e-3, jit_compile=compiled and not whole_step)
        model.compile(optimizer, "mse", jit_compile=compiled and whole_step)
        fit(model, callbacks=[keras_demon.FitHorizon()])
        return model.get_weights()

    assert_close(train(True), train(False))
