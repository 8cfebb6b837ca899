"""Where a step takes seconds, a trial may spend only a few."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
from helpers import outbox, trial, until

from trainperf.records.step_log import count_steps
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.tracking.trial_folder import read_events

SLOW = f"{Path(__file__).with_name('slow_projects.py')}:slow"


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "most_batches"), [(0, 3), (4, 6)])
def test_a_survey_spends_four_steps_and_a_few_validation_batches(workers, most_batches, work):
    marks = outbox()
    asked = trial(SLOW, args={"marks": str(marks), "step": 0.6, "validation_workers": workers}, task="survey")
    result = work(dataclasses.replace(asked, seconds=0.5))
    assert len((marks / "steps").read_text()) == 4 and len((marks / "batches").read_text()) <= most_batches
    pace = json.loads(Path(result.folder, WHOLE_RUN_FILE).read_text())["loop"]
    print(pace)
    assert pace["step"] >= 0.6 and (workers or pace["validation"] >= 16)


@pytest.mark.slow
def test_a_slow_step_is_all_the_warm_up_and_a_models_set_up_is_no_loading(launcher):
    asked = trial(SLOW, args={"marks": str(outbox()), "step": 4, "setup": 5, "workers": 2}, task="timed")
    job = launcher.start(asked, Path(tempfile.mkdtemp(dir=launcher.scratch)))
    ready = until(lambda: launcher.wait(0) or [event for event, _ in read_events(job.folder, 0) if "ready" in event])
    launcher.kill(job)
    assert count_steps(job.folder) == 1 and ready[0]["ready"]["settle"] == 1
