"""These check what is measured and said. How precisely is for the benchmarks."""

import signal
import statistics
import time
from pathlib import Path

import psutil
import pytest
from helpers import alive, command, custom, start, stored_runs, trial, until

from trainperf._utils import pauses
from trainperf.commands.bench import _extra_faults, bench_candidates
from trainperf.records.step_log import _TICK, STEP_LOG_FILE
from trainperf.records.trial import Result
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.race import STEPS_SIDE_BY_SIDE, TimedProcess
from trainperf.supervisor.rounds import run_round, why_not_together

pytestmark = pytest.mark.slow

PLANTED_PROJECTS = Path(__file__).parents[1] / "planted_projects.py"


def runner(ticks, turns, **options):
    Path(STEP_LOG_FILE).write_bytes(b"".join(_TICK.pack(when, 8 * i, 100 * i) for i, when in enumerate(ticks)))
    return TimedProcess(Path(), print, bool, turns=turns, **options)


def test_frozen_time_is_not_counted():
    # Steps of 0.4 s of thawed time. The first tick is from the warm-up.
    assert runner([5, 10.3, 10.7, 20.1, 20.5], [(10, 11), (20, 21)]).rate() == pytest.approx(8 / 0.4)


def test_page_faults_are_counted_from_the_first_turn_on():
    assert runner([5, 6, 10.3, 10.7, 20.1], [(10, 11), (20, 21)]).faults_per_step() == 100


@pytest.mark.parametrize(
    ("applied", "activations", "is_allowed_for"),
    [({}, 10, True), ({"allocator": "pooled"}, 10, False), ({}, 11, False)],
)
def test_page_faults_are_luck_only_between_candidates_that_allocate_alike(applied, activations, is_allowed_for):
    def candidate(applied, activations, faults):
        result = Result(status="ok", applied={"threads": 1} | applied, metrics={"memory/activations_mb": activations})
        return Candidate(trial("mlp"), "", result, faults=faults)

    extra = _extra_faults(candidate(applied, activations, [5, 1]), candidate({}, 10, [2, 3]))
    assert extra == ([3, -2] if is_allowed_for else [])


def test_steps_that_may_have_gained_from_a_freeze_are_not_timed():
    ticks = [10.01, 10.02, 10.3, 10.6, 10.9, 20.01, 20.02, 20.3, 20.6]
    assert runner(ticks, [(10, 11), (20, 21)], settle=2).rate() == pytest.approx(8 / 0.3)


def test_a_candidate_that_needs_long_turns_is_not_run_over_and_over_for_the_others_short_ones(session):
    waits = trial("slow_data", args={"seconds": 0.05, "workers": 0})  # 0.4 s a step, and three steps a turn
    candidates = [Candidate(waits, "waits"), Candidate(trial("mlp"), "computes")]
    assert run_round(session, candidates, 2, together=True)
    assert round(candidates[0].timed_seconds * candidates[0].rates[0] / 8) <= 8


@pytest.mark.parametrize(("seconds_left", "steps"), [(600, STEPS_SIDE_BY_SIDE), (0, 3)])
def test_slow_steps_are_timed_on_the_same_batches_for_as_long_as_the_deadline_allows(seconds_left, steps, session):
    trials = [trial(f"{PLANTED_PROJECTS}:computing", args={"seconds": seconds}) for seconds in (0.5, 0.15)]
    candidates = [Candidate(each, "") for each in trials]
    assert run_round(session, candidates, 0.1, together=True, until=pauses.clock() + seconds_left)
    assert [round(each.timed_seconds * each.rates[0] / 8) for each in candidates] == [steps - 1] * 2


def test_a_prefetching_loader_gains_nothing_from_the_other_candidates_turn(session):
    # Each worker sleeps 0.2 s for a batch of 8, so two cannot deliver more than 80 samples a second.
    candidates = [Candidate(trial("slow_data", args={"seconds": 0.025, "workers": 2}), name) for name in "ab"]
    assert run_round(session, candidates, 1.5, together=True)
    assert all(0 < candidate.rates[0] <= 80 * 1.05 for candidate in candidates)


def test_candidates_that_do_not_fit_together_take_turns_whole(session):
    def candidate(**fields):
        return Candidate(trial("mlp"), "", Result(status="ok", **fields))

    huge = candidate(metrics={"memory/host_mb": 10**7})
    assert "do not fit" in why_not_together([huge, huge])
    assert "several GPUs" in why_not_together([candidate(applied={"accelerator": "cuda", "devices": 2})])
    candidates = [Candidate(trial("patient"), "one"), Candidate(trial("mlp", {"devices": 2}), "two")]
    assert run_round(session, candidates, 0.2, together=False) and [
        len(candidate.rates) for candidate in candidates
    ] == [1, 1]


def test_a_candidate_that_dies_later_is_reported_and_one_round_gives_no_interval(session):
    dying = trial("faulty", args={"fault": "raise", "pause": 0.3}, budget=1)
    found = bench_candidates(
        session,
        [Candidate(trial("mlp", budget=1), "a"), Candidate(dying, "b"), Candidate(trial("mlp"), "c")],
        time.monotonic(),
    )
    assert [(row.status, row.verdict) for row in found.rows] == [
        ("ok", "baseline"),
        ("crashed", "inconclusive"),
        ("ok", "inconclusive"),
    ]
    assert found.rows[2].speedup_low is None and "the user's own mistake" in found.rows[1].notes[0]
    assert "Round 1 was run again, since b failed" in found.notes[0]


def test_only_candidates_with_the_same_workload_get_a_speedup(session):
    trials = trial("mlp", budget=1), trial("mlp", args={"width": 32}), trial("mlp", {"batch_size": 4})
    candidates = [Candidate(each, str(number)) for number, each in enumerate(trials)]
    _, wider, smaller_batch = bench_candidates(session, candidates, time.monotonic()).rows
    assert wider.other_workload and wider.speedup is None and wider.samples_per_s > 0
    logged = [session.tracker.client.get_run(row.run_ids[0]).data.metrics for row in (wider, smaller_batch)]
    assert "bench/speedup" not in logged[0]
    assert logged[1]["bench/speedup"] == pytest.approx(smaller_batch.speedup, rel=1e-4)


def test_inference_from_a_checkpoint_with_int8(session):
    target, args = "trainperf.recipes.vit:build", {"width": 48, "depth": 1}
    trained = session.run(trial(target, args=args, max_epochs=3), "train")
    options = {"mode": "inference", "checkpoint": trained.checkpoint, "budget": 1}
    candidates = [
        Candidate(trial(target, {"precision": precision}, args, **options), precision) for precision in ("fp32", "int8")
    ]
    plain, quantised = bench_candidates(session, candidates, time.monotonic()).rows
    assert plain.quality == trained.quality == pytest.approx(quantised.quality, abs=0.03), quantised.notes
    for row in (plain, quantised):
        assert 0 < row.latency_p50_ms <= row.latency_p95_ms <= row.latency_p99_ms and row.peak_mb > 0
    assert candidates[1].result.metrics["memory/weights_mb"] < 0.5 * candidates[0].result.metrics["memory/weights_mb"]


def test_the_command():
    project = "recipe=custom", f"recipe.target={PLANTED_PROJECTS}:slow_without_workers"
    status, text, content = command("bench", *project, "workers=0,2", "precision=fp32,int8", "budget=30")
    assert status == 0, text
    first, refused, workers, _ = content["rows"]
    assert (first["verdict"], refused["status"], refused["speedup"]) == ("baseline", "unsupported", None)
    assert workers["runs"] == len(workers["rates"]) == len(first["rates"])
    assert max(first["rates"]) <= 20 < min(workers["rates"])
    gains = [rate / reference for rate, reference in zip(workers["rates"], first["rates"], strict=True)]
    assert workers["speedup"] == pytest.approx(statistics.geometric_mean(gains))
    # A busy machine may fit only one round into the budget, and that gives no interval.
    assert workers["runs"] == 1 or workers["speedup_low"] < workers["speedup"] < workers["speedup_high"]
    client, runs = stored_runs()
    assert client.get_run(workers["run_ids"][0]).data.metrics["bench/speedup"] == pytest.approx(
        workers["speedup"], rel=1e-4
    )
    assert "report.html" in {artifact.path for artifact in client.list_artifacts(runs[0].info.run_id)}


@pytest.mark.parametrize(
    "how",
    [
        "SIGKILL",
        pytest.param("SIGINT", marks=pytest.mark.exhaustive),
        pytest.param("both", marks=pytest.mark.exhaustive),
    ],
)
def test_no_frozen_process_is_left(how):
    process = start("bench", *custom("mlp"), "workers=1,2", "budget=600")
    supervisor = psutil.Process(process.pid)

    def frozen():
        try:
            family = supervisor.children(recursive=True)
            return len(family) >= 5 and any(child.status() == psutil.STATUS_STOPPED for child in family) and family
        except psutil.NoSuchProcess:
            return False

    family = until(frozen)
    if how == "both":
        family[0].kill()
    process.send_signal(getattr(signal, how, signal.SIGKILL))
    assert "Traceback" not in process.communicate(timeout=60)[0]
    until(lambda: not alive(family), 20)
