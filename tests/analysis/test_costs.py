"""What the start of an epoch costs under other settings of the loaders."""

from dataclasses import replace

import pytest

from trainperf.analysis.costs import RunModel
from trainperf.records.applied import Applied
from trainperf.records.replays import LoaderTiming, Loading, StepTiming
from trainperf.records.whole_run import Durations, RunCounts, WholeRun


@pytest.mark.parametrize(
    ("changes", "reloads", "start", "seconds"),
    [
        ({}, False, 0.5, 3),
        ({"workers": 1}, False, 0.4, 2.9),
        ({"workers": 0}, False, 0, 0.5),
        ({"persistent_workers": True}, False, 0.1, 0.6),
        ({"persistent_workers": True}, True, 0.1, 2.6),
        ({"workers": 0}, True, 0, 0.5),
    ],
)
def test_only_workers_that_start_with_each_epoch_slow_its_first_step(changes, reloads, start, seconds):
    counts = RunCounts(steps=100, epochs=10, validations=0, checkpoints=0, is_known=True)
    survey = WholeRun(
        counts=counts, start_s=0, setup_s=0, loop=Durations(step=1, epoch=3), fork_s=2, reloads_loaders=reloads
    )
    own, step = Applied(workers=2, threads=2, devices=1), StepTiming(forward=1)
    model = RunModel(survey, own, step, LoaderTiming(train=Loading(start=0.5, workers=2)))
    ran = replace(own, **changes)
    pace = model.pace(ran, step, LoaderTiming(train=Loading(start=start, workers=ran.workers)))
    assert pace.epoch == pytest.approx(seconds)
