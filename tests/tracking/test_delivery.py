"""What cannot be delivered costs one warning, and a project can be moved."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainperf.records.trial import Result
from trainperf.tracking import history
from trainperf.tracking.store import resolve_uri
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import TrialFolder, open_folders, stored_result
from trainperf.tracking.uploads import deliver_abandoned


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    Tracker(resolve_uri(str(path := tmp_path_factory.mktemp("store") / "mlflow.db")))
    return path


@pytest.fixture(autouse=True)
def project(empty_store, empty_folder, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    shutil.copy(empty_store, "mlflow.db")


def opened(tracker, experiment="trainperf", inputs=None, **config):
    asked = {"label": "a run", "config": {"recipe": "convnet", "seed": 0} | config, "inputs": inputs or {}}
    root, tags = Path("trainperf-runs").resolve(), {"trainperf.task": "train"}
    return TrialFolder.create(root, store=tracker.name, experiment=experiment, asked=asked, tags=tags)


def left(trial_folder):
    """As a command leaves it that could not reach the store at its end."""
    trial_folder.finish(Result(status="ok", checkpoint=str(trial_folder.path / "last.ckpt")), [])
    trial_folder.release(delivered=False)
    return trial_folder


def next_command():
    tracker = Tracker(resolve_uri(None), warn=(warnings := []).append)
    deliver_abandoned(tracker)
    assert not open_folders(Path("trainperf-runs"))
    return tracker, warnings


def runs(tracker, name="trainperf"):
    return tracker.client.search_runs([tracker.experiment(name)], order_by=["start_time ASC"])


@pytest.mark.parametrize("location", ["no-such-scheme://bucket/a", "file:///dev/null/a"])
def test_artifacts_that_cannot_be_uploaded(location):
    tracker = Tracker(resolve_uri(None))
    tracker.client.create_experiment("trainperf", location)
    left(opened(tracker)), left(opened(tracker))
    tracker, warnings = next_command()
    assert [run.info.status for run in runs(tracker)] == ["FINISHED"] * 2
    assert len(warnings) == 1 and "Cannot upload artifacts" in warnings[0] and not next_command()[1]


@pytest.mark.parametrize("deleted", ["run", "experiment"])
def test_a_run_that_the_store_refuses_spoils_nothing(deleted):
    tracker = Tracker(resolve_uri(None))
    refused = opened(tracker, "other")
    if deleted == "run":
        tracker.deliver(refused)
        tracker.client.delete_run(refused.run_id)
    else:
        tracker.client.delete_experiment(tracker.experiment("other"))
    left(refused), left(opened(tracker))
    tracker, warnings = next_command()
    assert len(runs(tracker)) == len(warnings) == 1 and str(refused.path) in warnings[0] and not next_command()[1]


def test_a_run_whose_store_was_made_anew_arrives():
    trial_folder = opened(Tracker(resolve_uri(None)))
    trial_folder.run_id = "0" * 32
    trial_folder.save()
    left(trial_folder)
    assert [run.info.status for run in runs(next_command()[0])] == ["FINISHED"]


def test_a_project_that_was_moved(tmp_path, monkeypatch):
    left(opened(Tracker(resolve_uri(None))))
    undelivered = left(opened(next_command()[0]))
    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new é"))
    tracker, _ = next_command()
    assert len(runs(tracker)) == 2 and not (tmp_path / "old").exists()
    for run in runs(tracker):
        assert "result.json" in [artifact.path for artifact in tracker.client.list_artifacts(run.info.run_id)]
    folder = Path("trainperf-runs", undelivered.path.name).resolve()
    assert stored_result(folder).checkpoint == str(folder / "last.ckpt")


def test_runs_of_one_label_get_names_that_tell_them_apart():
    tracker = Tracker(resolve_uri(None))
    for content, config in (("a", {}), ("a", {"seed": 1}), ("a", {"recipe.lr": 0.1}), ("b", {})):
        left(opened(tracker, inputs={"code": {"train.py": content}}, **config))
        next_command()
    names = [run.info.run_name for run in runs(tracker)]
    assert names[:3] == ["a run", "seed=1 a run", "recipe.lr=0.1 a run"] and names[3].startswith("code=")
    assert history.load_sources(["trainperf"], tracker)[0][1][3].inputs == {"code": {"train.py": "b"}}


def uploaded():
    return b"".join(path.read_bytes() for path in (Path("mlflow.db"), *Path("mlartifacts").rglob("*.*")))


def test_the_output_of_a_killed_command_is_private_and_not_uploaded():
    trial_folder = opened(Tracker(resolve_uri(None)))
    for name in ("log.txt", "stacks.txt"):
        with (trial_folder.path / name).open("a") as file:
            file.write("swordfish")
    assert not any((trial_folder.path / name).stat().st_mode & 0o077 for name in (".", "log.txt", "stacks.txt"))
    trial_folder.release(delivered=False)
    assert [run.info.status for run in runs(next_command()[0])] == ["KILLED"]
    assert b"swordfish" not in uploaded() and (trial_folder.path / "log.txt").read_text() == "swordfish"


def test_a_folder_that_an_earlier_release_left_is_hidden_by_todays_rules():
    trial_folder = opened(Tracker(resolve_uri(None)), command="python t.py --roboflow-key swordfish")
    trial_folder.finish(Result(status="crashed", reason="KeyError: marlin", traceback="marlin"), [])
    trial_folder.path.chmod(0o755)
    trial_folder.release(delivered=False)
    (run,) = runs(next_command()[0])
    assert "--roboflow-key" in run.data.params["command"] and run.data.tags["reason"].startswith("KeyError")
    assert (
        b"swordfish" not in uploaded() and b"marlin" not in uploaded() and not trial_folder.path.stat().st_mode & 0o077
    )


FULL_DISK = """
import resource
from trainperf.records.trial import Options, Recipe, Result, Trial
from trainperf.report.terminal import Display
from trainperf.supervisor.session import Session

resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))
trial = Trial(recipe=Recipe.for_command(["python", "t.py"]))
with Session(Options(), Display(), preload=False) as session:
    for _ in range(3):
        session.close_trial(session.open(trial, "a run"), trial, Result(status="ok"))
"""


def test_a_full_disk_costs_one_line_and_no_result():
    Tracker(resolve_uri(None)).experiment("trainperf")
    done = subprocess.run([sys.executable, "-c", FULL_DISK], capture_output=True, text=True, check=True)
    first, second = done.stderr.splitlines()
    assert "disk is probably full" in first and "not yet in MLflow: 3" in second
    assert len(runs(next_command()[0])) == 3
