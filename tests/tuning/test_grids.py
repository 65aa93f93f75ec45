import itertools

import keras
import pytest

import keras_demon
import model_zoo
from tuning import grids, results, settings
from tuning.errors import UsageError
from tuning.settings import arguments, optimizers, paper

NAMED = grids.named()


def configurations(grid):
    return [each for each, _ in (NAMED[grid] if isinstance(grid, str) else grid).configurations()]


def tuples(grid, *keys):
    return sorted(
        tuple(results.show(each.get(key)) for key in keys) for each in configurations(grid)
    )


def crossed(*axes):
    return sorted(itertools.product(*([results.show(value) for value in axis] for axis in axes)))


@pytest.mark.long
def test_every_named_grid_has_its_listed_size_and_valid_optimizers():
    samples = {}
    for grid in NAMED.values():
        listed = configurations(grid)
        assert (len(listed), grid.seeds) == (grid.size, 5), grid.name
        for each in listed:
            for key in each.keys() - {"problem", "learning_rate", "epochs", "batch_size"}:
                samples[each["optimizer"], key, str(each[key])] = each
    for each in samples.values():
        assert optimizers.make(each, total_steps=100).total_steps == 100


def test_weights_that_match_the_pattern_do_not_decay():
    key, pattern = settings.parse_assignment("exclude_from_weight_decay=bias|gamma")
    chosen = {"optimizer": "sgd", "learning_rate": 0.5, "weight_decay": 0.5}
    optimizer = optimizers.make(chosen | {key: settings.check(key, pattern)}, total_steps=1)
    weights = [keras.Variable(1.0, name=name) for name in ("kernel", "bias", "gamma")]
    optimizer.apply([keras.ops.zeros(())] * 3, weights)
    assert [float(weight.numpy()) for weight in weights] == [0.75, 1, 1]


def test_padam():
    rates = [0.1, 0.03, 0.01, 0.003, 0.001, 0.0003]
    keys = ("epochs", "learning_rate", "partial", "momentum", "beta_2")
    powers = [1 / 4, 1 / 8, 1 / 16]
    assert tuples("padam-cifar10-resnet20", *keys) == crossed([300], rates, powers, [0.9], [0.999])
    assert tuples("padam-cifar100-vgg16", *keys) == crossed([150], rates, powers, [0.9], [0.999])
    assert tuples("padam-mnist-vae", *keys) == crossed(
        [50], [0.003, 0.001, 0.0003, 0.0001], [0.4, 0.25, 0.125, 0.0625], [0.9], [0.999]
    )


@pytest.mark.parametrize(
    ("problem", "epochs", "rates"),
    [
        ("cifar10-resnet20", 300, [3.0, 1.0, 0.3, 0.1, 0.03, 0.01]),
        ("cifar100-vgg16", 150, [1.0, 0.3, 0.1, 0.03]),
    ],
)
def test_onecycle(problem, epochs, rates):
    keys = ("epochs", "learning_rate", "momentum", "momentum_schedule", "batch_size")
    lows = ["onecycle-momentum(low=0.85)", "onecycle-momentum(low=0.8)"]
    expected = crossed([epochs], rates, [0.97, 0.95, 0.9], lows, [128, 256, 512])
    assert tuples(f"onecycle-{problem}", *keys) == expected
    preview = optimizers.make(configurations(f"onecycle-{problem}")[0], 2).preview(2)
    assert preview["learning_rate"] == pytest.approx([rates[0] / 10, rates[0]])
    assert preview["momentum"] == pytest.approx([0.97, 0.85])


def test_table_6():
    one = [
        each
        for each in configurations("schedules-mnist-vae")
        if (each["epochs"], each["learning_rate"], each["momentum"]) == (50, 0.001, 0.9)
    ]
    assert [each["delay"] for each in one if each["optimizer"] == "demon-sgd"] == [0, 0.5, 0.75]
    assert {results.show(each["schedule"]) for each in one if each["optimizer"] == "sgdm"} == {
        "constant",
        "plateau(factor=0.1, patience=5)",
        "step(at=[0.5, 0.75], factor=0.1)",
        "step(at=[0.25, 0.5, 0.75], factor=0.1)",
        "step(at=[0.33, 0.66], factor=0.1)",
        "step(at=[0.1, 0.25, 0.5, 0.75], factor=0.1)",
        *(f"smooth(factor={f}, stairs={s})" for f in (0.01, 0.001) for s in ("epochs", 10)),
    }


def test_tables_14_and_18():
    problems, demons = ["cifar100-vgg16", "cifar10-resnet20"], ["demon-sgd", "demon-adam"]
    assert tuples(
        "delay-ablation", "problem", "epochs", "optimizer", "momentum", "delay"
    ) == crossed(problems, [150], demons, [0.9, 0.95], [0.0, 0.5, 0.75])
    names = "cycle-1 cycle-2 restart-2 restart-4 step-50-75 step-75-90 step-85-95"
    schedules = ["linear(delay=0.75)", "demon(delay=0.75)", *names.split(" ")]
    keys = ("problem", "epochs", "momentum", "schedule", "momentum_schedule")
    assert tuples("momentum-schedules", *keys) == crossed(
        problems[1:], [75], [0.9], ["constant"], schedules
    )


# Wilson's section D, with * on the best.
WILSON = {
    "cifar10-vgg-bn": {
        "sgd": "2 1 *.5 .25 .05 .01",
        "sgdm": "2 1 *.5 .25 .05 .01",
        "adagrad": ".1 .05 *.01 .0075 .005",
        "rmsprop": ".005 .001 .0005 *.0003 .0001",
        "adam": ".005 .001 .0005 *.0003 .0001 .00005",
    },
    "war-and-peace-lstm": {
        "sgd": "2 *1 .5 .25 .125",
        "sgdm": "2 *1 .5 .25 .125",
        "adagrad": ".4 .2 .1 *.05 .025",
        "rmsprop": ".02 .01 .005 .0025 .00125 .000625 *.0005 .0001",
        "adam": ".005 .0025 .00125 *.000625 .0003125 .00015625",
    },
    "span-parser": {
        "sgd": "1 .5 .2 *.1 .05 .02 .01",
        "sgdm": "1 .5 .2 .1 *.05 .02 .01 .005 .002",
        "adagrad": "1 .5 .2 .1 .05 *.02 .01 .005 .002 .001 .0005 .0002 .0001",
        "adam": ".01 .005 *.002 .001 .0005 .0002 .0001",
    },
    "generative-parser": {
        "sgd": "1 *.5 .25 .1 .05 .025 .01",
        "sgdm": ".25 .1 .05 .02 *.01 .005 .002 .001",
        "adagrad": "5 2.5 1 .5 *.25 .1 .05 .02 .01",
        "rmsprop": ".05 .02 .01 .005 *.002 .001 .0005 .0002 .0001",
        "adam": ".005 .002 .001 *.0005 .0002 .0001",
    },
}


@pytest.mark.parametrize("problem", WILSON)
def test_wilsons_step_sizes(problem):
    printed = [(name, rate) for name, rates in WILSON[problem].items() for rate in rates.split()]
    found = [
        (each["optimizer"], each["learning_rate"]) for each in configurations(f"wilson-{problem}")
    ]
    assert found == [(name, float(rate.lstrip("*"))) for name, rate in printed]
    for name, rate in printed:
        if rate.startswith("*"):
            assert paper.best(problem, name, 1)["learning_rate"][0] == float(rate[1:])


def test_wilsons_decay():
    sgd = [each for each in configurations("wilson-decay") if each["optimizer"] == "sgd"]
    found = [(each["schedule"].get("every_epochs"), each["schedule"].get("factor")) for each in sgd]
    assert found == [
        *itertools.product([10, 20, 40, 80, 120, 160], [0.1, 0.5, 0.8, 0.9]),
        (None, None),
    ]
    rates = optimizers.make(sgd[0], 200).preview(200)["learning_rate"]
    assert rates[[9, 10, 20]] == pytest.approx([1, 0.1, 0.01])


def test_the_main_grids_surround_the_best_settings():
    for name, grid in NAMED.items():
        if name.startswith("demon-"):
            listed = configurations(grid)
            for problem, optimizer, epochs in {
                (s["problem"], s["optimizer"], s["epochs"]) for s in listed
            }:
                assert (
                    settings.resolve(
                        {"problem": problem, "optimizer": optimizer, "epochs": epochs}
                    )[0]
                    in listed
                )
    rates = {
        s["learning_rate"]
        for s in configurations("demon-cifar10-resnet20")
        if s["optimizer"] == "demon-sgd"
    }
    assert rates == {0.003, 0.01, 0.03, 0.1, 0.3}


@pytest.mark.parametrize(
    ("problem", "optimizer", "epochs", "expected"),
    [
        ("cifar10-resnet20", "sgdm", 30, {"learning_rate": 0.3, "momentum": 0.9}),
        ("cifar10-resnet20", "sgdm", 90, {"learning_rate": 0.1}),
        ("cifar100-vgg16", "adamw", 75, {"learning_rate": 0.0003, "weight_decay": 0.01}),
        ("tinyimagenet-resnet56", "demon-adam", 40, {"momentum": 0.95, "delay": 0.75}),
        (
            "ptb-lstm",
            "demon-sgd",
            39,
            {"momentum": 0.3, "final_momentum": -0.5, "global_clipnorm": 5},
        ),
        ("mnist-vae", "qhm", 5, {"learning_rate": 0.01, "nu": 0.8}),
        ("mnist-vae", "rmsprop", 50, {"learning_rate": None}),
    ],
)
def test_defaults_are_the_papers_at_the_nearest_budget(problem, optimizer, epochs, expected):
    found, _ = settings.resolve({"problem": problem, "optimizer": optimizer, "epochs": epochs})
    assert {key: found.get(key) for key in expected} == expected


def test_the_names_known_without_keras_are_the_librarys():
    assert settings.ARGUMENTS.read_text() == arguments.text(), arguments.__doc__
    assert settings.SCHEDULES.keys() - {"plateau"} == set(keras_demon.schedules.names())
    for name in model_zoo.names():
        assert paper.best(name, "adam", 1)


CLEAN = """problem = "mnist-vae"
optimizer = "aggmo"
epochs = 3
learning_rate = [1.0, 0.1]
betas = [0.0, 0.9]
schedule = { name = "step", at = [0.5], factor = [0.1, 0.5] }
"""


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "clean.toml").write_text(CLEAN)
    typed = (
        CLEAN.upper()
        .replace("1.0", "1")
        .replace("LEARNING_", "Learning-")
        .replace("\n", "\r\n\r\n")
    )
    (tmp_path / "typed.TOML").write_bytes(typed.encode("utf-8-sig"))
    clean = configurations(grids.get(str(tmp_path / "clean.toml")))
    assert [each["betas"] for each in clean] == [[0.0, 0.9]] * 4
    assert repr(configurations(grids.get(str(tmp_path / "typed.TOML")))) == repr(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 0.1", "Did you mean 'learning_rate'"),
        ("[[sweep]]\nseeds = 2", "Unknown key: 'seeds'"),
        ("delay = 0.5", "adam has no delay"),
        ("momentum = [0.9, 1.0]", "momentum must be"),
        ("learning_rate = '0.1'", "learning_rate must be a number"),
        ("learning_rate = nan", "learning_rate must be a number"),
        ("learning_rate = []", "empty list"),
        ("momentum = 0.9\nbeta_1 = 0.8", "set twice"),
        ("schedule = { name = 'step', factr = 0.1 }", "Did you mean 'factor'"),
        ("seeds = [1, 2]", "seeds is how many"),
        ("learning_rate = 0,1", "line 3"),
        ("seeds = 33334", "limit is 100,000"),
        pytest.param("epochs = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 10**6, "at most 1,000,000 bytes", id="long"),
    ],
)
def test_mistakes_in_a_file(grid_file, text, message):
    with pytest.raises(UsageError, match=message):
        grids.read(grid_file(f'optimizer = "adam"\n{text}', "mnist-vae")).configurations()
