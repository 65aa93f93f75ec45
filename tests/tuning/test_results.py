import csv
import json

import pytest

from tuning import results, storage
from tuning.errors import UsageError

# Format 1, with only the fields that it requires. Every later release must read this.
FORMAT_1 = {
    "format": 1,
    "status": "completed",
    "validation": 2.0,
    "test": 3.0,
    "metric": "loss",
    "maximize": False,
    "settings": {"optimizer": "adam", "note": "=1+1", "final_momentum": -0.5},
    "seed": 0,
    "curves": {"validation": [4.0, 2.0]},
}


def test_format_1_opens_even_with_fields_from_the_future(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "a.json").write_text(json.dumps(FORMAT_1 | {"later": 1}))
    search = {"format": 1, "name": "mine", "inputs": "", "runs": ["a", "not-yet"]}
    (tmp_path / "search.json").write_text(json.dumps(search))
    found = results.read(tmp_path)
    assert (found.name, found.planned, [run.test for run in found.runs]) == ("mine", 2, [3.0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(FORMAT_1 | {"format": 3}), "Upgrade"),
        ("{", "damaged"),
        ('{"format": 1}', "not a run"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        results.read(tmp_path)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    run = results.Run(**{key: value for key, value in FORMAT_1.items() if key != "format"})
    results.Table(tmp_path, [run.settings]).write([run])
    (row,) = csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())
    assert (row["note"], row["final_momentum"], row["test"]) == ("'=1+1", "-0.5", "3.0")


def test_a_folder_has_one_writer(tmp_path):
    with (
        storage.locked(tmp_path),
        pytest.raises(UsageError, match="Another process"),
        storage.locked(tmp_path),
    ):
        pass
