"""Where a step takes seconds, a trial may spend only a few."""

import contextlib
import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import outbox, trial, until
from torch.utils.data import DataLoader, TensorDataset

from trainperf._utils import pauses
from trainperf.measure.stopwatch import LOOP
from trainperf.records.step_log import count_steps
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.tracking.trial_folder import read_events
from trainperf.worker.replays.loaders import _time_loader
from trainperf.worker.survey.prediction import Epoch, paces

SLOW = f"{Path(__file__).with_name('slow_projects.py')}:slow"


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "most_batches"), [(0, 4), (4, 6)])
def test_a_survey_spends_four_steps_and_a_few_validation_batches(workers, most_batches, work):
    marks = outbox()
    asked = trial(SLOW, args={"marks": str(marks), "step": 0.6, "validation_workers": workers}, task="survey")
    result = work(dataclasses.replace(asked, seconds=0.5))
    assert len((marks / "steps").read_text()) == 4 and len((marks / "batches").read_text()) <= most_batches
    pace = json.loads(Path(result.folder, WHOLE_RUN_FILE).read_text())["loop"]
    assert pace["step"] >= 0.6 and (workers or pace["validation"] >= 16)


@pytest.mark.parametrize(("measured", "predicted"), [([5, 3, 1, 1], 16), ([5, 3], 32), ([5], 50)])
def test_the_rest_of_a_validation_is_predicted_from_its_warmest_batches(measured, predicted):
    epoch = Epoch(steps=[[(0.0, 1.0, LOOP)]], batches={0: [[(0.0, float(seconds), LOOP)] for seconds in measured]})
    assert paces([epoch], {0: 10})[LOOP].validation == predicted


@pytest.mark.slow
@pytest.mark.parametrize(("max_steps", "steps", "least"), [(80, 5, 0.3), (40, 4, 0)])
def test_a_survey_times_the_start_of_a_second_epoch_if_the_run_has_one(max_steps, steps, least, work):
    marks = outbox()
    args = {"marks": str(marks), "step": 0.6, "workers": 1}
    result = work(dataclasses.replace(trial(SLOW, args=args, task="survey", max_steps=max_steps), seconds=0.5))
    assert len((marks / "steps").read_text()) == steps
    run = json.loads(Path(result.folder, WHOLE_RUN_FILE).read_text())
    assert min(run["loop"]["epoch"], run["fork_s"]) >= least and run["fork_s"] < 1.5


def test_the_start_of_workers_that_persist_is_not_charged_with_an_abandoned_epochs_prefetching(monkeypatch):
    loader = DataLoader(TensorDataset(torch.zeros(8)), num_workers=1, persistent_workers=True)
    passes, waited, clock = DataLoader.__iter__, [], pauses.clock
    monkeypatch.setattr(DataLoader, "__iter__", lambda self: waited.append(1000) or passes(self))
    monkeypatch.setattr(pauses, "clock", lambda: clock() + sum(waited))
    with contextlib.ExitStack() as undo:
        assert 0 < _time_loader(loader, torch.device("cpu"), 0, undo).start < 1000


@pytest.mark.slow
def test_a_slow_step_is_all_the_warm_up_and_a_models_set_up_is_no_loading(launcher):
    asked = trial(SLOW, args={"marks": str(outbox()), "step": 4, "setup": 5, "workers": 2}, task="timed")
    job = launcher.start(asked, Path(tempfile.mkdtemp(dir=launcher.scratch)))
    ready = until(lambda: launcher.wait(0) or [event for event, _ in read_events(job.folder, 0) if "ready" in event])
    launcher.kill(job)
    assert count_steps(job.folder) == 1 and ready[0]["ready"]["settle"] == 1
