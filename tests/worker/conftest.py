import contextlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import outbox, until

import trainperf
from trainperf.records.step_log import read_steps
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.supervisor.launcher import Launcher

SCRIPTS = Path(__file__).with_name("scripts")


class Project:
    """The current folder, with the scripts in it, and a launcher for trials of them."""

    def __init__(self, trials, record):
        self.record = record
        shutil.copytree(SCRIPTS, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        self.launcher, self.trials = Launcher(preload=False, root=trials), trials

    def start(self, line, settings=None, task="train", seconds=None, **options):
        words = line if isinstance(line, list) else [sys.executable, *line.split()]
        trial = Trial(
            recipe=Recipe.for_command(words),
            settings=trainperf.Settings(**settings or {}),
            options=Options(**options),
            task=task,
            seconds=seconds,
        )
        return self.launcher.start(trial, Path(tempfile.mkdtemp(dir=self.trials)))

    def run(self, *args, **kwargs):
        job = self.start(*args, **kwargs)
        while not job.ended:
            self.launcher.wait(1)
        result = job.outcome()
        result.folder = str(job.folder)
        print(result.status, result.reason, result.traceback, result.notes, sep="\n")
        return result

    def run_for_real(self, line):
        """In this process, which has torch loaded already."""
        script, *arguments = line.split()
        runpy.run_path(script)["main"](arguments)
        self.record.unlink()

    def real_weights(self, line):
        """What the script itself would make of the project as it is now."""
        with contextlib.chdir(shutil.copytree(".", tempfile.mkdtemp(dir=self.trials.parent), dirs_exist_ok=True)):
            self.run_for_real(line)
            return torch.load("final.pt")

    def time_for_a_while(self, *args, ticks=0, samples=0, **kwargs):
        job = self.start(*args, task="timed", **kwargs)

        def has_run_enough():
            return len(steps := read_steps(job.folder)) > ticks and steps[-1].samples >= samples

        until(lambda: self.launcher.wait(0) or job.ended or has_run_enough())
        assert not job.ended, job.outcome()
        return job

    def events(self, name):
        lines = self.record.read_text().splitlines() if self.record.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def files(self):
        paths = Path().rglob("*")
        return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def project(empty_folder, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RECORD", str(record := outbox() / "record.jsonl"))  # where the scripts say what they did
    project = Project(tmp_path_factory.mktemp("trials"), record)
    yield project
    project.launcher.close()
