"""The papers' three small studies. Each module can `measure`, `summarise` and `draw`."""

import importlib
from pathlib import Path

from tuning import display
from tuning.errors import unknown

NAMES = ("convergence", "regression", "counterexample")


def run(name: str, out: Path) -> None:
    """Write NAME.csv, NAME.png and NAME.pdf to `out`, and print the findings."""
    if name.lower() not in NAMES:
        raise unknown("study", name, NAMES)
    from tuning.report.figures import save

    name = name.lower()
    out.mkdir(parents=True, exist_ok=True)
    study = importlib.import_module(f"tuning.studies.{name}")
    table = study.measure()
    table.to_csv(out / f"{name}.csv", index=False)
    save(study.draw(table), out / name)
    display.say(study.summarise(table).to_string(float_format="{:.3g}".format))
    display.say(f"Figure: {out / name}.png")
