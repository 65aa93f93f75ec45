"""The `keras-demon` command. Each command imports what it needs, so that start-up is quick."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import model_zoo
from tuning.cli.quiet import quieten
from tuning.errors import UsageError

app = typer.Typer(
    help="Train and tune with Demon (decaying momentum) and the optimizers it is compared with.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Limit = Annotated[
    int | None, Option(min=1, metavar="N", help="Keep the first N examples of each split.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Count the runs, measure their time, and write nothing.")
]
DataDir = Annotated[
    Path | None,
    Option(help="A folder of the publishers' files. Without it, tensorflow-datasets is used."),
]


@app.command("demo")
def run_demo(
    out: Annotated[Path, Option(file_okay=False, help="The folder to write.")] = Path("demo"),
) -> None:
    """Run a short example from start to finish."""
    from tuning.cli.demo import run

    run(out)


@app.command()
def problems(as_json: Json = False) -> None:
    """List the problems of the model zoo."""
    keys = ("name", "parameters", "batch_size", "epochs", "metric", "maximize")
    rows = [{key: getattr(model_zoo.get(name), key) for key in keys} for name in model_zoo.names()]
    _list(rows, as_json, keys[:-1])


@app.command("train")
def run_train(
    problem: Annotated[str, Argument(help="A name from `problems`, or your own as file.py:name.")],
    optimizer: Annotated[str, Option(help="demon-sgd, demon-adam, sgdm, adam, ...")],
    out: Annotated[Path, Option(file_okay=False, help="The run's folder.")],
    epochs: Annotated[int | None, Option(help="Default: the problem's first budget.")] = None,
    learning_rate: Annotated[float | None, Option(help="The starting or peak value.")] = None,
    momentum: Annotated[float | None, Option(help="Likewise; beta_1 for Adam.")] = None,
    delay: Annotated[float | None, Option(help="The share of the run before Demon decays.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of a grid file.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="One seed gives one result.")] = 0,
    holdout: Annotated[bool, Option("--holdout", help="Validate, as a trial of `tune`.")] = False,
    devices: Annotated[
        str,
        Option(
            metavar="N|all|cpu:N",
            help="GPUs to use. `all` also joins a cluster in TF_CONFIG; `cpu:N` splits the CPU.",
        ),
    ] = "1",
    limit: Limit = None,
    data_dir: DataDir = None,
    final: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="An option of the problem's final step (NCSN's samples)."),
    ] = None,
) -> None:
    """Train one problem. Settings left out are the paper's best. The same command resumes."""
    from tuning import settings
    from tuning.cli import train
    from tuning.loop import devices as device_choice
    from tuning.settings import problems

    named = {
        "problem": problems.locate(problem, Path.cwd()),
        "optimizer": optimizer,
        "epochs": epochs,
        "learning_rate": learning_rate,
        "momentum": momentum,
        "delay": delay,
    }
    given = {key: value for key, value in named.items() if value is not None}
    for key, value in map(settings.parse_assignment, assignments or ()):
        if settings.spell(key) in given:
            raise UsageError(f"{settings.spell(key)} is given twice.")
        given[settings.spell(key)] = value
    options = train.Options(
        seed=seed,
        holdout=holdout,
        limit=limit,
        data_dir=data_dir,
        devices=device_choice.parse(devices),
        final=dict(map(settings.parse_assignment, final or ())),
    )
    train.train(given, out, options)


@app.command()
def grids(as_json: Json = False) -> None:
    """List the papers' grids."""
    from tuning.grids import named

    rows = [
        {
            "name": grid.name,
            "configurations": grid.size,
            "seeds": grid.seeds,
            "description": grid.description,
            "problems": grid.problems,
        }
        for grid in named().values()
    ]
    _list(rows, as_json, ("name", "configurations", "seeds", "description"))


@app.command("tune")
def run_tune(
    grid: Annotated[
        str, Argument(metavar="GRID|FILE.toml", help="A name from `grids`, or a file.")
    ],
    out: Annotated[
        Path | None, Option(file_okay=False, help="The search's folder; not needed for a dry run.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, max=10**9, metavar="N", help="One budget in place of the grid's.")
    ] = None,
    seeds: Annotated[int | None, Option(min=1, metavar="N", help="Run seeds 0 to N - 1.")] = None,
    rerun_best: Annotated[
        int, Option(min=0, metavar="N", help="Then give each optimizer's best N more seeds.")
    ] = 0,
    rerun_seeds: Annotated[
        int, Option(min=1, max=1000, metavar="N", help="How many seeds those end up with.")
    ] = 5,
    limit: Limit = None,
    data_dir: DataDir = None,
    dry_run: DryRun = False,
) -> None:
    """Run a grid. The same command resumes it, and a larger grid runs only what is new."""
    from tuning import grids
    from tuning.cli import tune

    chosen = grids.get(grid).override(epochs, seeds)
    options = tune.Options(
        limit=limit, data_dir=data_dir, rerun_best=rerun_best, rerun_seeds=rerun_seeds
    )
    if dry_run:
        tune.estimate(chosen, options)
    elif out is None:
        raise UsageError("Missing option '--out'.")
    else:
        tune.tune(chosen, out, options)


@app.command("reproduce")
def run_reproduce(
    problem: Annotated[str | None, Argument(help="By default, all that have their data.")] = None,
    out: Annotated[
        Path | None, Option(file_okay=False, help="The folder; not needed for a dry run.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="One of the paper's budgets.")] = None,
    seeds: Annotated[int, Option(min=1, max=1000, metavar="N", help="For each result.")] = 5,
    printed: Annotated[
        bool, Option("--printed", help="Only the results whose settings the paper prints.")
    ] = False,
    only: Annotated[
        list[str] | None, Option(metavar="OPTIMIZER", help="Only this optimizer's results.")
    ] = None,
    also: Annotated[
        list[str] | None, Option(metavar="OPTIMIZER", help="Run it too, at its defaults.")
    ] = None,
    data_dir: DataDir = None,
    dry_run: DryRun = False,
) -> None:
    """Rerun the Demon paper's results, and set ours beside them. The same command resumes."""
    from tuning.cli import reproduce

    if out is None and not dry_run:
        raise UsageError("Missing option '--out'.")
    options = reproduce.Options(
        problem=problem,
        epochs=epochs,
        seeds=seeds,
        printed_only=printed,
        only=only or (),
        also=also or (),
        data_dir=data_dir,
    )
    reproduce.reproduce(options, None if dry_run else out)


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="From `train`, `tune` or a Tuner.")],
) -> None:
    """Write DIR/report.html, also for a search that is still running."""
    from tuning import display, report

    display.say(f"Report: {report.write(folder)}")


@app.command()
def study(
    name: Annotated[str, Argument(metavar="convergence|regression|counterexample")],
    out: Annotated[Path, Option(file_okay=False, help="The folder to write.")],
) -> None:
    """Check one of the papers' theoretical claims, and draw a figure."""
    from tuning import studies

    studies.run(name, out)


def _list(rows: list[dict[str, Any]], as_json: bool, columns: tuple[str, ...]) -> None:
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    from tuning import display

    display.table(columns, ([row[column] for column in columns] for row in rows))


def main() -> None:
    quieten()
    try:
        app(prog_name="keras-demon")
    except (UsageError, model_zoo.DataError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
