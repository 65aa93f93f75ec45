"""`keras-demon train`: one run, in a folder of its own."""

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuning import display, results, settings, storage
from tuning.engine.folders import RunFolder
from tuning.engine.trial import Trial
from tuning.errors import UsageError
from tuning.loop import devices
from tuning.loop.devices import Wanted
from tuning.settings import Settings, problems

if TYPE_CHECKING:
    from tuning.engine.history import Progress
    from tuning.engine.problem_task import ProblemTask

CHECKPOINT, MODEL, WEIGHTS = RunFolder.CHECKPOINT, "model.keras", "model.weights.h5"


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that `train` takes besides the settings."""

    seed: int = 0
    holdout: bool = False
    limit: int | None = None
    data_dir: Path | None = None
    devices: Wanted = field(default_factory=Wanted)
    final: dict[str, Any] = field(default_factory=dict)


def train(given: Settings, out: Path, options: Options) -> results.Run:
    """Train, resume or, if `out` already holds this very run, just report it."""
    chosen, sources = settings.resolve({k: settings.check(k, v) for k, v in given.items()})
    request = chosen | {"seed": options.seed, "holdout": options.holdout, "limit": options.limit}
    _check_folder(out, request)
    writes = devices.writes_results(options.devices)
    try:
        problems.get(chosen["problem"]).check_finish(**options.final)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--final: {error}") from error

    from tuning.engine.executor import Executor
    from tuning.engine.problem_task import ProblemTask
    from tuning.settings import optimizers

    used = devices.open_devices(options.devices)
    defaults = _library_defaults(optimizers.make(chosen, total_steps=1), chosen)
    task = ProblemTask(
        chosen["problem"],
        chosen["batch_size"],
        data_dir=options.data_dir,
        holdout=options.holdout,
        limit=options.limit,
        devices=used,
    )
    request["data"] = task.inputs
    sources |= dict.fromkeys(defaults, "the library's default")
    with storage.locked(out) if writes else contextlib.nullcontext():
        seen = _check_folder(out, request)
        if task.variant_among(seen):
            raise UsageError(
                f"{out} holds another run (the problem's model or score has changed). "
                "Choose another --out."
            )
        if (out / results.RESULT).exists():
            run = results.read_run(out / results.RESULT)
            display.say(f"{out} already holds this run: {display.outcome(run)}.")
            return run
        if writes:
            storage.remove_partial_files(out)
            results.write_document(out / results.REQUEST, {"request": request, "problems": seen})
            task.finish = functools.partial(_finish, task, out, chosen, options.final)
        _announce(chosen | defaults, sources, task, used, resuming=(out / CHECKPOINT).exists())
        executor = Executor(RunFolder(out, writes))
        with display.progress() as bar:
            steps = bar.add_task("training", total=chosen["epochs"] * task.steps_per_epoch)

            def watch(progress: "Progress") -> None:
                bar.update(steps, completed=progress.step)
                if progress.step % task.steps_per_epoch == 0 and not progress.diverged:
                    figures = display.scores(dict(progress.last))
                    display.say(f"epoch {progress.epochs}/{chosen['epochs']}: {figures}")

            executor.watch = watch
            stored = executor.run(task, Trial(chosen, options.seed, sources=sources))
    assert stored is not None
    run = stored.run
    if run.status == results.DIVERGED:
        display.say(f"The run {display.outcome(run)}, and was stopped. Try a lower learning rate.")
    else:
        figures = display.scores({"validation": run.validation, "test": run.test, **run.final})
        display.say(f"Completed: {figures} ({run.metric}).")
    display.say(f"Result: {out / results.RESULT}")
    return run


def _check_folder(out: Path, request: dict[str, Any]) -> dict[str, str]:
    """Returns what the folder has seen of a user's problem."""
    if (out / results.REQUEST).exists():
        document = results.read_document(out / results.REQUEST)
        earlier = document["request"]
        if earlier.get("optimizer") in settings.NAMED_RATES:
            earlier.setdefault("learning_rate", settings.UNNAMED_RATE)
        keys = [key for key in earlier | request if key != "data" or key in request]
        changes = [
            f"{key} was {results.show(earlier.get(key)) or 'unset'}, "
            f"is now {results.show(request.get(key)) or 'unset'}"
            for key in keys
            if earlier.get(key) != request.get(key)
        ]
        if changes:
            raise UsageError(
                f"{out} holds another run ({'; '.join(changes)}). Choose another --out."
            )
        return dict(document.get("problems", {}))
    for name in (results.RESULT, results.SEARCH, CHECKPOINT, MODEL, WEIGHTS):
        if (out / name).exists():
            raise UsageError(f"{out} already has a {name} from other work. Choose another --out.")
    return {}


def _library_defaults(optimizer: Any, chosen: Settings) -> dict[str, Any]:
    """The optimizer's keys that neither the user nor a paper set."""
    from tuning.engine.history import rate_and_momentum

    config, first = optimizer.get_config(), rate_and_momentum(optimizer)
    defaults = {}
    for key in ("learning_rate", *settings.OPTIMIZERS[chosen["optimizer"]]):
        value = config.get(key.replace("momentum", str(optimizer.momentum_name)))
        value = first.get(key) if isinstance(value, dict) else value
        if key not in chosen and value is not None:
            defaults[key] = float(f"{value:.6g}") if isinstance(value, float) else value
    return defaults


def _announce(
    shown: Settings,
    sources: dict[str, str],
    task: "ProblemTask",
    used: devices.Devices,
    resuming: bool,
) -> None:
    display.table(("setting", "value", "from"), [(k, v, sources[k]) for k, v in shown.items()])
    if shown.get("schedule", {}).get("name") == "plateau" and task.splits.validation is None:
        display.say("With no validation split, the decay follows the training loss; see --holdout.")
    verb = "Resuming from the checkpoint" if resuming else "Training"
    display.say(f"{verb} on {used.description}, {task.steps_per_epoch} steps an epoch.")


def _finish(
    task: "ProblemTask", out: Path, chosen: Settings, final: dict[str, Any], model: Any
) -> dict[str, float]:
    """result.json comes after this: until it is there, the same command carries on."""
    own = ":" in chosen["problem"]  # A user's layers may not be serializable.
    with storage.replacing(out / (WEIGHTS if own else MODEL)) as partial:
        (model.save_weights if own else model.save)(partial)
    return task.problem.finish(model, task.splits, out, **final)
