"""Races on a simulated device. Its rate is exact by construction, so none of this depends on the machine's speed."""

import itertools
import json

import pytest
import simulated
from helpers import outbox, trial

from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.rounds import run_round


@pytest.fixture
def gpu():
    return outbox() / "gpu"


def on_device(file, depth, seconds, settings=None, **options):
    args = {"file": str(file), "depth": depth, "seconds": seconds}
    return trial(f"{simulated.__file__}:queued", settings, args, **options)


@pytest.mark.parametrize("depth", [1, 5, 40])
def test_a_race_times_the_device_and_not_its_queue(depth, untracked, gpu):
    candidates = [Candidate(on_device(gpu, depth, seconds), "") for seconds in (0.02, 0.022)]
    assert run_round(untracked, candidates, 0.6, together=True)
    (first,), (second,) = (candidate.rates for candidate in candidates)
    assert first == pytest.approx(8 * 50, rel=0.03) and first / second == pytest.approx(1.1, rel=0.03)
    # No candidate began while the other's work was still queued.
    pairs = itertools.pairwise(simulated.launches(gpu))
    handovers = [launched - done for (before, _, done), (after, launched, _) in pairs if before != after]
    assert len(handovers) >= 3 and min(handovers) > 0


def test_a_candidate_alone_keeps_its_queue_short(untracked, gpu):
    candidate = Candidate(on_device(gpu, 1000, 0.1), "")
    assert run_round(untracked, [candidate], 0.5, together=False)
    assert candidate.rates == [pytest.approx(8 * 10, rel=0.03)]
    assert max(done - launched for _, launched, done in simulated.launches(gpu)) < 1.5


def test_run_times_the_device_too(work, gpu):
    result = work(on_device(gpu, 40, 0.02, max_steps=30, check=False, save="none"))
    assert result.metrics["speed/samples_per_s"] == pytest.approx(8 * 50, rel=0.03)


def test_workers_that_keep_up_with_slow_steps_do_not_lengthen_the_turns(launcher, gpu):
    job = launcher.start(on_device(gpu, 5, 1.0, {"workers": 12}, task="timed"), gpu.parent)
    events = gpu.with_name("events.jsonl")
    while not job.ended and not (events.exists() and '"ready"' in events.read_text()):
        launcher.wait(0.05)
    launcher.kill(job)
    assert json.loads(events.read_text().splitlines()[-1])["ready"] == {"settle": 1, "stride": 1, "queues": True}
