"""What earlier releases stored still opens, and a program that follows their docs still runs. See released/README.md."""

import contextlib
import json
import runpy
import shutil
import sqlite3
import subprocess
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from helpers import QUIET, distance, searching, stored_runs, trial

import trainperf
from trainperf.cli.main import main
from trainperf.commands.tune.plan import SearchPlan
from trainperf.tracking import history
from trainperf.tracking.store import resolve_uri
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import stored_result

RELEASED = Path(__file__).with_name("released")
FIRST, SECOND = RELEASED / "426bae6", RELEASED / "2275599"
both_releases = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)


def project():
    lightning.seed_everything(0)
    return runpy.run_path(str(RELEASED / "project.py"))["build"]()


def trials(file):
    return json.loads(file.read_text())["trials"]


def restore_store(release):
    """The release's MLflow store, as if it had been written in the working folder."""
    from mlflow.db import upgrade

    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        store.executescript((release / "mlflow.sql").read_text().replace("/project", str(Path.cwd())))
    upgrade.callback(resolve_uri(None))  # `mlflow db upgrade`, which a later MLflow asks of any older store


def restore_folder(source, name):
    folder = shutil.copytree(source, Path(name))
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace("/project", str(Path.cwd())))
    return folder


def runs_in_store(experiment):
    ((_, runs),) = history.load_sources([experiment], Tracker(resolve_uri(None)))
    return runs


def assert_same_trial(result, stored):
    for name in ("run_id", "status", "applied", "no_effect", "metric", "goal", "curve", "hardware", "versions"):
        assert getattr(result, name) == stored[name], name
    assert result.metrics.items() >= stored["metrics"].items() and result.quality == stored["metrics"]["val/accuracy"]
    assert " ".join(result.notes) == " ".join(stored["notes"])
    if "equivalence" in stored:  # the first release had none of these
        assert (result.given, result.seed_digest, result.inputs) == tuple(
            stored[name] for name in ("given", "seed_digest", "inputs")
        )
        assert {name: getattr(result.equivalence, name) for name in stored["equivalence"]} == stored["equivalence"]


@both_releases
def test_the_store(release):
    restore_store(release)
    runs = runs_in_store("trainperf")
    for run, stored in zip(runs, trials(release / "run.json"), strict=True):
        assert_same_trial(run, stored)
    assert runs[-1].ran.micro_batch_size == 4
    assert [(row.label, row.runs, row.overrides) for row in trainperf.compare().rows] == [
        ("defaults", 2, []),
        ("micro_batch_size=4", 2, ["micro_batch_size=4"]),
    ]


def test_the_store_of_a_command_that_was_run_and_tuned():
    restore_store(SECOND)
    for run, stored in zip(runs_in_store("command"), trials(SECOND / "command.json"), strict=True):
        assert_same_trial(run, stored)
    baseline, fused = trainperf.compare("command").rows
    assert fused.overrides == ["fused_optimizer=true"] and fused.comparable and not fused.other_workload
    assert fused.speedup == pytest.approx(fused.rates[0] / baseline.rates[0])


@pytest.mark.parametrize(
    "file", [FIRST / "run.json", SECOND / "run.json", SECOND / "command.json"], ids=["426bae6", "2275599", "command"]
)
def test_the_json_file(file):
    stored = trials(file)
    assert main(["compare", str(file), "--json", "out.json"]) == 0
    rows = json.loads(Path("out.json").read_text())["rows"]
    halves = stored[: len(stored) // 2], stored[len(stored) // 2 :]
    assert [row["rates"] for row in rows] == [[t["metrics"]["speed/samples_per_s"] for t in half] for half in halves]
    assert rows[1]["speedup"] and rows[1]["comparable"]
    for entry in stored:
        assert json.loads(json.dumps(trainperf.Result.from_json(entry).to_json())).items() >= entry.items()


def test_the_trial_folders():
    folders = [FIRST / "trial", *(file.parent for file in SECOND.glob("runs/*/last.ckpt"))]
    assert len(folders) == 4
    for folder in folders:
        stored, result = json.loads((folder / "result.json").read_text()), stored_result(folder)
        assert_same_trial(result, stored)
        assert (result.settings, result.config) == (stored["settings"], stored["config"])
        trainperf.export_weights(result.checkpoint, "weights.pt")
        project()[0].load_state_dict(torch.load("weights.pt"))


def test_a_trial_that_the_first_release_left_undelivered():
    restore_store(FIRST)
    folder = restore_folder(FIRST / "trial", "trainperf-runs/left")
    state = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(state | {"store": resolve_uri(None), "run_id": None, "sent": 0}))
    Path("trainperf-runs/.open").mkdir()
    Path("trainperf-runs/.open/left").touch()
    assert [row.runs for row in trainperf.compare().rows] == [3, 2]


def test_trials_that_were_left_by_an_outage_and_by_a_kill():
    restore_store(SECOND)
    runs = restore_folder(SECOND / "runs", "trainperf-runs")
    unsent, killed = (runs / marker.name for marker in sorted((runs / ".open").iterdir()))
    stored = json.loads((unsent / "result.json").read_text())
    assert [run.info.status for run in stored_runs(experiment="killed")[1]] == ["RUNNING"]

    assert [row.runs for row in trainperf.compare().rows] == [3, 2]
    delivered = runs_in_store("trainperf")[-1]
    assert_same_trial(delivered, stored | {"run_id": delivered.run_id})
    (closed,) = stored_runs(experiment="killed")[1]
    assert (closed.info.status, closed.data.tags["status"]) == ("KILLED", "interrupted")
    assert not list((runs / ".open").iterdir())

    unbroken, resumed = project(), project()
    lightning.Trainer(accelerator="cpu", max_epochs=3, **QUIET).fit(*unbroken)
    trainperf.Trainer(accelerator="cpu", max_epochs=3, **QUIET).fit(*resumed, ckpt_path=killed / "resume.ckpt")
    assert distance(resumed[0], unbroken[0]) < 1e-6


@pytest.mark.parametrize(
    ("release", "more"),
    [(FIRST, {}), (SECOND, {"checkpointing": "2full+4ops", "transforms": "fused", "compile": "none"})],
    ids=[FIRST.name, SECOND.name],
)
def test_the_settings_file(release, more):
    given = {"precision": "bf16", "micro_batch_size": "auto", "devices": (0, 2), "workers": 0}
    assert trainperf.Settings.load(release / "settings.yaml").given() == given | more


def test_the_file_that_tune_wrote(capsys):
    tuned = {"precision": "fp32", "micro_batch_size": 8}
    (tuning,) = (json.loads(file.read_text()) for file in SECOND.glob("runs/*/tuning.json"))
    with warnings.catch_warnings(action="ignore"):  # that it was tuned for other hardware
        assert trainperf.Settings.load(SECOND / "tuned.yaml").given() == tuned
        assert main(["run", "--config-name", str(SECOND / "tuned.yaml"), "--cfg", "job"]) == 0
    assert trainperf.Settings(**tuning["settings"]) == trainperf.Settings(**tuned)
    assert "micro_batch_size: 8" in capsys.readouterr().out


def test_the_progress_of_a_search(untracked):
    (file,) = SECOND.glob("runs/.index/tune-*.json")
    stored = json.loads(file.read_text())
    with searching(untracked, trial(f"{RELEASED}/project.py:build", {"micro_batch_size": 1})) as search:
        plan = SearchPlan(search, file)
        assert plan.resume() and (plan.done, search.best.changes) == (stored["done"], {"micro_batch_size": 8})
    assert search.best.added[0].gain == stored["best"]["added"][0]["gain"]
    del stored["facts"]["padding_share"], stored["facts"]["epoch_share"]  # replays measure what these stood for
    assert vars(search.facts).items() >= stored["facts"].items()


@both_releases
def test_the_sharded_checkpoint(release):
    trainperf.export_weights(release / "sharded", "weights.pt")
    assert distance(torch.load("weights.pt"), torch.load(release / "weights.pt")) < 1e-6
    trainer = trainperf.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    trainer.fit(*project(), ckpt_path=release / "sharded")
    assert trainer.global_step == 12


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch ended")
@pytest.mark.parametrize("micro", [4, None])
@both_releases
def test_the_checkpoint_from_the_middle_of_an_epoch(release, micro):
    """The first release counted micro-batches. Lightning restarts the loader, so this one begins at the third batch."""
    module, train, _ = project()
    rest_first = torch.utils.data.Subset(train.dataset, [*range(16, 48), *range(16)])
    trainer = trainperf.Trainer(trainperf.Settings(micro_batch_size=micro), accelerator="cpu", max_epochs=1, **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(rest_first, 8), ckpt_path=release / "mid_epoch.ckpt")
    assert trainer.global_step == 6 and distance(module, dict(torch.load(release / "weights.pt"))) < 1e-6


def test_the_flags_that_only_the_help_shows(capsys):
    for command, flag in (("compare", "--report"), ("ui", "--port"), ("run", "--package")):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert flag in capsys.readouterr().out.replace(",", " ").split()


@pytest.mark.parametrize(
    "parts",
    [
        "quick",
        pytest.param("run from_python", marks=pytest.mark.slow),
        pytest.param("metrics_of_recipes bench diagnose tune selftest", marks=pytest.mark.exhaustive),
    ],
)
def test_a_program_that_uses_every_documented_name(parts):
    done = subprocess.run([sys.executable, RELEASED / "program.py", *parts.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
