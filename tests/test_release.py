"""What trainperf 0.1.0 stored still opens, and a program written against it still runs. See released/README.md."""

import contextlib
import json
import runpy
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from helpers import QUIET, distance

import trainperf
from trainperf.analysis import comparison, diagnose, tuning
from trainperf.cli.main import main
from trainperf.records.trial import Result
from trainperf.tracking import history
from trainperf.tracking.recovery import deliver_abandoned
from trainperf.tracking.store import resolve_uri
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import stored_result

RELEASED = Path(__file__).with_name("released")
TRIALS = json.loads((RELEASED / "run.json").read_text())["trials"]


def project():
    lightning.seed_everything(0, verbose=False)
    return runpy.run_path(str(RELEASED / "project.py"))["build"]()


@pytest.fixture
def tracker():
    from mlflow.db import upgrade

    dump = (RELEASED / "mlflow.sql").read_text().replace("file:///project", Path.cwd().as_uri())
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        store.executescript(dump)
    upgrade.callback(resolve_uri(None))  # `mlflow db upgrade`, which a later MLflow asks of any older store
    return Tracker(resolve_uri(None))


def test_the_store(tracker):
    ((_, runs),) = history.load_sources(["trainperf"], tracker)
    assert [(run.run_id, run.applied, run.quality) for run in runs] == [
        (trial["run_id"], trial["applied"], trial["metrics"]["val/accuracy"]) for trial in TRIALS
    ]
    assert runs[0].notes == [" ".join(TRIALS[0]["notes"])] and runs[-1].ran.micro_batch_size == 4
    rows = trainperf.compare().rows
    assert [(row.label, row.runs, row.overrides) for row in rows] == [
        ("defaults", 2, []),
        ("micro_batch_size=4", 2, ["micro_batch_size=4"]),
    ]


def test_a_trial_folder_that_was_left_undelivered(tracker):
    folder = shutil.copytree(RELEASED / "trial", Path("trainperf-runs/left").resolve())
    assert stored_result(folder).metrics == TRIALS[0]["metrics"]
    state = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(state | {"store": tracker.name, "run_id": None, "sent": 0}))
    Path("trainperf-runs/.open").mkdir()
    Path("trainperf-runs/.open/left").touch()
    deliver_abandoned(tracker)
    assert [row.runs for row in trainperf.compare().rows] == [3, 2]
    project()[0].load_state_dict(torch.load(folder / "last.ckpt")["state_dict"])


def test_the_json_file():
    assert main(["compare", str(RELEASED / "run.json"), "--json", "out.json"]) == 0
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert [row["rates"] for row in rows] == [
        [trial["metrics"]["speed/samples_per_s"] for trial in pair] for pair in (TRIALS[:2], TRIALS[2:])
    ]
    assert Result.from_json(TRIALS[0]).to_json().items() >= TRIALS[0].items()


def test_the_settings_file():
    given = {"precision": "bf16", "micro_batch_size": "auto", "devices": (0, 2), "workers": 0}
    assert trainperf.Settings.load(RELEASED / "settings.yaml").given() == given


def test_the_sharded_checkpoint():
    trainperf.export_weights(RELEASED / "sharded", "weights.pt")
    assert distance(torch.load("weights.pt"), torch.load(RELEASED / "weights.pt")) < 1e-6
    trainer = trainperf.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    trainer.fit(*project(), ckpt_path=RELEASED / "sharded")
    assert trainer.global_step == 12


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch ended")
@pytest.mark.parametrize("micro", [4, None])
def test_the_checkpoint_from_the_middle_of_an_epoch(micro):
    """It counted micro-batches. Lightning begins the loader anew, so this one begins where the epoch had stopped."""
    module, train, _ = project()
    rest_first = torch.utils.data.Subset(train.dataset, [*range(16, 48), *range(16)])
    trainer = trainperf.Trainer(trainperf.Settings(micro_batch_size=micro), accelerator="cpu", max_epochs=1, **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(rest_first, 8), ckpt_path=RELEASED / "mid_epoch.ckpt")
    assert trainer.global_step == 6 and distance(module, dict(torch.load(RELEASED / "weights.pt"))) < 1e-6


def test_the_returned_types_are_at_the_top_too():
    assert (trainperf.Result, trainperf.Comparison) == (Result, comparison.Comparison)
    assert (trainperf.Diagnosis, trainperf.Tuning) == (diagnose.Diagnosis, tuning.Tuning)


def test_the_flags_and_keys_of_the_command_line(capsys):
    composed = "--multirun --cfg --resolve --package --config-dir --config-path --config-name --json"
    keys = "seed max_steps max_epochs experiment tracking_uri timeout memory_budget resume save checkpoint budget"
    documented = {
        "run": f"{composed} {keys} objective tolerance mode",
        "bench": f"{composed} --format --csv",
        "diagnose": composed,
        "tune": f"{composed} --output",
        "compare": "--baseline --target --report --fail-if-slower --fail-if-larger --fail-if-worse --format --csv --json",
        "ui": "--port",
    }
    for command, words in documented.items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(words.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.slow
def test_a_program_that_uses_every_documented_name():
    done = subprocess.run([sys.executable, RELEASED / "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
