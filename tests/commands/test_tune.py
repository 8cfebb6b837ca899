"""These check what is chosen and said, on gains that are planted as pauses. Real gains are for the benchmarks."""

import dataclasses
import itertools
import json
import math
import random
import signal
from pathlib import Path

import matplotlib.text
import pytest
from helpers import command, custom, searching, start, stored_runs, trial, until

import trainperf
from trainperf._utils import machine, pauses
from trainperf.analysis import quality, space, stats
from trainperf.analysis.forecast import forecast, gain_of
from trainperf.analysis.search import Contribution
from trainperf.analysis.tuning import TrialSummary, Tuning
from trainperf.commands.tune import memory, stages
from trainperf.commands.tune.quality import QualityGate
from trainperf.commands.tune.summary import summarize
from trainperf.commands.tune.tuner import tune_trial
from trainperf.commands.tune.verify import Verifier
from trainperf.config.compose import Composer
from trainperf.records.applied import Applied
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.whole_run import Durations, RunCounts, WholeRun
from trainperf.report import charts
from trainperf.report.tuning import as_settings_file, headline, write_tuning
from trainperf.settings import DEFAULTS

PLANTED_PROJECTS = Path(__file__).parents[1] / "planted_projects.py"
# What the first release searched. A later setting answers for itself, in its field.
RELEASED = [
    *("precision", "channels_last", "checkpointing", "micro_batch_size", "compile", "fused_optimizer"),
    *("cudnn_benchmark", "attention", "allocator", "threads", "strategy", "loader", "workers", "prefetch", "cache"),
]


def only(*keys):
    """Choices that fix every other setting."""
    return {key: [DEFAULTS[key]] for key in space.SEARCHED if key not in keys}


def as_words(choices):
    return [f"{key}={json.dumps(value).strip(chr(34))}" for key, (value,) in choices.items()]


def state(facts=None, **applied):
    return space.SearchState(Applied.from_stored({"accelerator": "cpu"} | applied), facts or space.WorkloadProfile())


def test_every_setting_is_searched_or_left_out_on_purpose():
    assert sorted([*space.SEARCHED, *space.LEFT_OUT]) == sorted(DEFAULTS)
    assert sorted(space.order(space.WorkloadProfile())) == sorted(space.SEARCHED)
    leave_the_arithmetic_alone = {"allocator", "threads", "workers", "prefetch"}
    assert set(RELEASED) - set(quality.ARITHMETIC) == leave_the_arithmetic_alone


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_every_move_is_a_valid_setting_and_keeps_the_batch(accelerator):
    busy = {"attention": "math", "checkpointing": "full", "workers": 3, "prefetch": 2, "devices": 2}
    now = state(accelerator=accelerator, batch_size=48, micro_batch_size=6, **busy)
    found = {key: space.moves(key, now, {}) for key in space.SEARCHED}
    moves = [move for listed in found.values() if not isinstance(listed, str) for move in listed]
    assert all(trainperf.Settings(**move).as_dict().items() >= move.items() for move in moves)
    assert {move["micro_batch_size"] for move in found["micro_batch_size"]} <= {3, 8, 24}
    assert found["strategy"] == [{"strategy": "fsdp"}]
    assert (found["cudnn_benchmark"] == [{"cudnn_benchmark": True}]) == (accelerator == "cuda")


def test_the_diagnosis_orders_the_search_and_rules_settings_out():
    assert space.order(space.WorkloadProfile("input"))[:2] == ["transforms", "cache"]
    assert space.order(space.WorkloadProfile("optimizer"))[0] == "fused_optimizer"
    cheap = state(space.WorkloadProfile("compute", input_share=0.01, convolutions=False))
    assert "under 15%" in space.moves("workers", cheap, {})
    assert space.moves("workers", state(cheap.facts, workers=8), {}) == [{"workers": 0}]
    assert "under 2%" in space.moves("cache", cheap, {}) and "no convolutions" in space.moves(
        "channels_last", cheap, {}
    )
    # Once the rest is four times as fast, loading matters.
    assert space.moves("cache", dataclasses.replace(cheap, speedup=4), {}) == [{"cache": "disk"}]


def test_all_that_the_diagnosis_suggests_is_tried_together():
    images = space.WorkloadProfile("input", input_share=0.7)
    find_their_own_waste = {"trim_padding": True, "cache_frozen": True, "lazy_logits": True, "matmul": "onednn"}
    assert space.suggested(state(images), {"allocator": ["default"]}) == find_their_own_waste | {
        "transforms": "fused",
        "cache": "disk",
        "channels_last": True,
        "convolution": "winograd",
        "fused_optimizer": True,
    }
    text = space.WorkloadProfile("compute", input_share=0.01, convolutions=False, optimizer_share=0.001)
    assert space.suggested(state(text), {}) == {"allocator": "pooled"} | find_their_own_waste
    on_a_gpu = space.suggested(state(images, accelerator="cuda"), {})
    assert on_a_gpu["workers"] > 0 and on_a_gpu["pin_memory"] and "precision" not in on_a_gpu


def test_what_is_refused_or_has_no_effect_is_set_apart_and_not_tried_again(session):
    with searching(session, trial("mlp")) as search:
        changes = {"tensor_parallel": 2, "channels_last": True, "fused_optimizer": True}
        together = stages._working_subset(search, {}, changes)
    assert together.changes == {"fused_optimizer": True} and together.label == "fused_optimizer=true"
    assert set(search.facts.ruled_out) == {"tensor_parallel", "channels_last"} and not search.moves("channels_last")


def test_settings_are_tried_in_one_process_and_leave_no_trace(session):
    with searching(session, trial("cnn", {"threads": 1})) as search:
        started = session.launcher._count
        many = {"channels_last": True, "fused_optimizer": True, "allocator": "pooled", "workers": 1}
        tried = [search.candidate(changes) for changes in (many, {"precision": "bf16"}, {"checkpointing": "full"})]
        assert session.launcher._count == started and all(each.ok and each.parts for each in tried)
        assert tried[0].result.applied.items() >= many.items() and tried[2].peak_mb < search.baseline.peak_mb
        # Had the first three left anything behind, the last would not match the original.
        timings = search.trials.timings
        assert {key for key, _ in timings.proved} == {"channels_last", "fused_optimizer", "checkpointing"}
        assert ("precision", "bf16") in timings.guarded
        assert search.candidate({"micro_batch_size": 2}).survey and session.launcher._count == started + 1


def test_a_candidates_host_memory_does_not_count_what_earlier_ones_left(session):
    with searching(session, trial("cnn")) as search:
        tried = [search.candidate(each) for each in ({"precision": "bf16"}, {"channels_last": True}, {"threads": 1})]
    baseline = search.baseline.result.metrics["memory/host_mb"]
    assert [each.result.metrics["memory/host_mb"] for each in tried] == pytest.approx([baseline] * 3, abs=60)


@pytest.mark.parametrize(("how", "status"), [("memory", "oom"), ("dies", "crashed")])
def test_the_search_survives_a_candidate(how, status, session):
    with searching(session, trial(f"{PLANTED_PROJECTS}:failing_when_fused", args={"how": how})) as search:
        together = stages._working_subset(search, {}, {"fused_optimizer": True, "channels_last": True})
    assert together.changes == {"channels_last": True} and together.ok
    assert search.candidate({"fused_optimizer": True}).result.status == status


def test_a_replay_finds_the_setting_that_changes_the_gradients(session):
    with searching(session, trial("tempting")) as search:
        together = stages._working_subset(search, {}, {"fused_optimizer": True, "channels_last": True})
    assert together.changes == {"fused_optimizer": True} and "channels_last" in search.facts.ruled_out


@pytest.mark.parametrize(
    ("gains", "expected", "has_interval"),
    [
        ([2.0], 2, False),
        ([1.8, 2.2], 1.99, False),
        ([2.5, 6, 15], 2.5, False),
        ([0.9, 2, 2, 2.1], 2, False),
        ([1.1, 1.12, 1.11], 1.11, True),
    ],
)
def test_no_figure_is_given_that_the_rounds_do_not_hold(gains, expected, has_interval):
    gain = gain_of(stats.paired_ratio(gains, [1] * len(gains)), gains)
    assert gain.value == pytest.approx(expected, abs=0.01) and (gain.low is not None) == has_interval


def test_a_forecast_counts_the_start_and_the_exit_on_both_sides():
    counts = RunCounts(steps=100, epochs=2, validations=2, checkpoints=0, is_known=True)
    before, after = (
        WholeRun(counts=counts, start_s=6, exit_s=2, setup_s=setup, loop=Durations(validation=validation))
        for setup, validation in ((0, 5), (1, 1))
    )
    found = forecast(0.8, stats.Estimate(4), [(before, after)])
    assert (found.baseline_seconds, found.seconds) == pytest.approx((8 + 80 + 10, 9 + 20 + 2))


def test_paired_runs_can_reject_by_the_loss_alone_and_never_vouch():
    def judged(losses):
        measures = {"values": [0.99] * 3, "baseline": [0.99] * 3, "baseline_losses": [0.020, 0.021, 0.019]}
        check = quality.Check(verdict="unchecked", reason="", steps=100, loss="val/loss", losses=losses, **measures)
        criterion = quality.QualityCriterion(metric="val/accuracy", goal="max", tolerance=0.01, whole_run=False)
        criterion.first_loss = 2.3
        return criterion.update(check), check.verdict

    assert judged([0.021, 0.021, 0.020]) == (True, "inconclusive") and judged([0.10, 0.11, 0.10]) == (True, "worse")


def test_the_users_values_fix_or_narrow_a_setting():
    assert space.moves("workers", state(), {"workers": [None]}) == "you set it"
    assert space.moves("workers", state(space.WorkloadProfile(loader_waits=True), workers=2), {"workers": [2, 7]}) == [
        {"workers": 7}
    ]
    busy = state(space.WorkloadProfile(loader_waits=False), threads=99)
    assert all("threads" not in move for move in space.moves("workers", busy, {"threads": [99]}))


@pytest.mark.parametrize(
    ("loss", "noise", "wrong"), [(0.0101, 0.002, "kept"), (0.0101, 0.02, "kept"), (0, 0.02, "worse")]
)
@pytest.mark.parametrize("goal", ["max", "min"])
def test_the_gate_is_seldom_wrong_although_it_looks_after_every_seed(loss, noise, wrong, goal):
    rng, errors = random.Random(0), 0
    for _ in range(500):
        values = [1 + (loss if goal == "min" else -loss) + rng.gauss(0, noise) for _ in range(8)]
        verdicts = (quality.judge(values[:n], [1] * n, goal, 0.01) for n in range(1, 9))
        errors += next((verdict for verdict in verdicts if verdict != "inconclusive"), None) == wrong
    assert errors <= 0.06 * 500


def test_the_gate_needs_seeds_to_say_kept_and_few_to_see_a_collapse():
    assert quality.judge([0.9, 0.9], [0.9, 0.9], "max", 0.01) == "inconclusive"
    assert quality.judge([0.9] * 3, [0.9] * 3, "max", 0.01) == "kept"
    assert quality.judge([0.5, 0.1], [0.9, 0.9], "max", 0.01) == "worse"
    assert quality.judge([0.5, 0.1], [0.9, 0.9], "min", 0.01) == "inconclusive"


def test_a_gross_loss_within_what_seeds_differ_by_calls_for_more_seeds_and_is_rejected_without_them():
    criterion = quality.QualityCriterion(metric="val/accuracy", goal="max", tolerance=0.01, whole_run=False)
    check = quality.Check(verdict="unchecked", reason="", steps=30, values=[0.38, 0.40], baseline=[0.45, 0.76])
    assert not criterion.update(check) and not check.rejected
    longer = quality.Check(
        verdict="unchecked", reason="", steps=30, values=[0.38, 0.4, 0.7], baseline=[0.45, 0.76, 0.5]
    )
    criterion.update(longer)
    for ended in (check, longer):
        criterion.finish(ended)
    assert (check.verdict, check.rejected, longer.verdict, longer.rejected) == ("worse", True, "inconclusive", False)


def test_what_was_chosen_for_workers_goes_with_them():
    before = {"workers": 2, "persistent_workers": True, "prefetch": 4, "cache": "ram"}
    assert space.moved(before, {"workers": 0}, {}) == {"workers": 0, "cache": "ram"}
    assert space.moved(before, {"workers": 1}, {}) == before | {"workers": 1}
    assert space.moved(before, {"workers": 0}, {"prefetch": [4]}) == {"workers": 0, "prefetch": 4, "cache": "ram"}


@pytest.mark.slow
def test_a_faster_setting_that_harms_accuracy_is_rejected_for_the_next():
    Path("tuned.yaml").write_text("# mine\n")
    fixed = as_words(only("channels_last", "fused_optimizer") | {"threads": [1]})
    status, text, found = command("tune", *custom("late_harm"), *fixed, "budget=150", "max_epochs=4")
    assert status == 0, text
    assert found["overrides"] == ["fused_optimizer=true"] and found["quality"] == "kept", text
    assert found["checks"][0]["verdict"] == "worse" and found["finished"] and found["first_answer_s"]
    assert found["run_speedup"] == pytest.approx(found["baseline_run_seconds"] / found["run_seconds"], rel=0.15)
    assert found["speedup_low"] <= found["speedup"] <= found["speedup_high"] and found["speedup"] > 1
    assert found["schema"] == 1 and found["run_steps"] == 40 and "was rejected" in text and "Plan for 150 s" in text
    assert [step["settings"] for step in found["added"]] == [{"fused_optimizer": True}]
    assert trainperf.Settings.load(found["file"]) == trainperf.Settings(fused_optimizer=True, threads=1)
    assert trainperf.Settings(**found["settings"]) == trainperf.Settings.load("tuned.yaml")
    assert Path(found["report"]).with_name("replaced.yaml").read_text() == "# mine\n"

    client, runs = stored_runs()
    assert {one["run_id"] for one in found["trials"]} <= {run.info.run_id for run in runs}
    assert {run.data.tags["trainperf.task"] for run in runs} >= {"tune", "quality", "bench"}
    assert all(run.info.status != "RUNNING" for run in runs)
    (winner,) = (run for run in runs if "bench/speedup" in run.data.metrics)
    assert winner.data.metrics["bench/speedup"] == pytest.approx(
        found["samples_per_s"] / found["baseline_samples_per_s"], rel=1e-3
    )
    assert {"report.html", "tuned.yaml"} <= {file.path for file in client.list_artifacts(winner.info.run_id)}


@pytest.mark.slow
def test_settings_are_found_that_fit_and_a_real_run_stays_inside(session):
    peak = session.run(trial("deep"), "plain").metrics["memory/peak_mb"]
    asked = trial("deep", memory_budget=f"{0.3 * peak}MiB", budget=25, max_steps=10)
    found = tune_trial(session, asked, only("checkpointing", "micro_batch_size"), pauses.clock())
    real = session.run(dataclasses.replace(asked, settings=found.settings), "tuned")
    assert found.overrides and found.baseline_peak_mb == pytest.approx(peak, rel=0.02)
    assert real.status == "ok" and real.metrics["memory/peak_mb"] <= 0.3 * peak


@pytest.mark.exhaustive
def test_batch_norm_is_split_only_if_nothing_else_fits(session):
    asked = trial("deep", args={"norm": True})
    with searching(session, asked, only("checkpointing", "micro_batch_size")) as search:
        baseline = search.baseline
        search.limit_mb = 0.85 * baseline.peak_mb
        assert [list(way.changes) for way in memory.candidates_that_fit(search, baseline)] == [["checkpointing"]]
        search.limit_mb = 0.3 * baseline.peak_mb
        ways = memory.candidates_that_fit(search, baseline)
        assert ways and all(way.splits_batch_norm and search.fits(way) for way in ways)
        search.limit_mb = 0.001
        assert not memory.candidates_that_fit(search, baseline)
        memory.minimize_memory(search)
    assert search.best.peak_mb < 0.3 * baseline.peak_mb and search.best.changes["checkpointing"] == "full"


def check_quality(session, project, steps, monkeypatch):
    monkeypatch.setattr("trainperf.analysis.quality.QualityCriterion.is_alarming", lambda _, check, times=1: times == 1)
    with searching(session, trial(f"{PLANTED_PROJECTS}:{project}")) as search:
        pair = search.baseline, search.candidate({"fused_optimizer": True})
    quality = QualityGate(session, 0.01, pair[0].result)
    quality.choose_length(search.trials, pair, 1000, run_steps=steps)
    return quality.check(*pair), quality.notes


def test_seeds_that_train_alike_are_one_seed_to_the_quality_check(session, monkeypatch):
    check, notes = check_quality(session, "without_randomness", 3, monkeypatch)
    assert check.verdict == "inconclusive" and "on 1 seed" in check.reason and "higher is better" in check.reason
    assert has_note(notes, NoteKind.SAME_SEED)


def test_the_quality_check_keeps_percentages_near_one_on_one_scale(session, monkeypatch):
    check, _ = check_quality(session, "in_percent_near_one", 3, monkeypatch)
    assert check.baseline[:3] == check.values[:3] == pytest.approx([0.009, 0.012, 0.009])


def verified(session, project, changes, prepare=lambda verifier: None):
    """What `tune` makes of a search that these changes have won."""
    with searching(session, asked := trial(project, max_epochs=2)) as search:
        search.best = search.drop_ineffective(search.candidate(changes))
        verifier = Verifier(search, 0.01)
        verifier._survives_spot_check = lambda _: True
        prepare(verifier)
        verifier.run(spare_until=math.inf)
        verifier.settle()
    return summarize(search, asked, verifier, None)


def test_a_chosen_precision_is_guarded_and_a_replay_vouches_for_the_rest(session):
    def no_time_for_equivalence(verifier):
        verifier.equivalence_gate.is_affordable = bool

    found = verified(session, "mlp", {"precision": "bf16", "fused_optimizer": True}, no_time_for_equivalence)
    assert (found.overrides, found.quality) == (["precision=bf16", "fused_optimizer=true", "guard=strict"], "guarded")
    Path("tuned.yaml").write_text(as_settings_file(found))
    loaded = trainperf.Settings.load("tuned.yaml")
    assert loaded == found.settings and loaded.guard == "strict"
    assert loaded.tuned.workload["batch_size"] == 8 and loaded.tuned.workload == found.shapes


@pytest.mark.exhaustive
def test_compiling_is_proved_on_a_step_with_dropout(session):
    found = verified(session, f"{PLANTED_PROJECTS}:with_dropout", {"compile": "default", "fused_optimizer": True})
    assert (found.overrides, found.quality) == (["compile=default", "fused_optimizer=true"], "kept"), found.notes
    assert not found.equivalence.left_out


def test_what_fails_the_guards_first_checks_is_dropped(session):
    found = verified(session, f"{PLANTED_PROJECTS}:ruined_by_rounding", {"precision": "bf16"})
    assert not found.overrides and any("precision=bf16 failed the guard" in note for note in found.notes)
    (ended,) = (result for result in session.results if "precision" in result.switched_off)
    assert "precision: " in stored_runs(session.root.parent)[0].get_run(ended.run_id).data.tags["switched_off"]


@pytest.mark.slow
def test_proved_settings_are_kept_and_an_unfinished_search_is_resumed(session, monkeypatch):
    asked, choices = (
        trial("tempting", {"channels_last": False}, max_epochs=30, budget=100),
        only("fused_optimizer", "threads"),
    )

    def run_out(*_):
        raise trainperf.errors.OutOfTime

    with monkeypatch.context() as patch:
        patch.setattr(stages, "try_moves", run_out)
        first = tune_trial(session, asked, choices | {"threads": [None, 1]}, pauses.clock())
    assert first.overrides == ["fused_optimizer=true"] and first.quality == "kept" and not first.checks, first
    assert "same training" in first.quality_reason and first.hours_saved > 0
    assert (first.finished, first.out_of_time) == (False, ["threads"])
    assert f"resume=true budget={first.suggested_budget}" in headline(first)

    monkeypatch.setattr(stages, "try_suggested", run_out)  # that stage is done
    second = tune_trial(
        session, asked.with_options(resume=True, budget=110), choices | {"threads": [None, 1]}, pauses.clock()
    )
    assert second.finished and "fused_optimizer=true" in second.overrides
    assert any("threads=1" in tried.label for tried in second.trials)


@pytest.mark.slow
def test_with_nothing_to_gain_it_says_keep_your_baseline():
    from projects import mlp

    found = trainperf.tune(mlp, choices={key: value for key, (value,) in only("channels_last").items()}, budget=60)
    assert (found.settings, found.speedup, found.quality, found.overrides) == (trainperf.Settings(), 1, "kept", [])
    assert (
        "Keep your baseline" in Path(found.file).read_text() and trainperf.Settings.load(found.file) == found.settings
    )


@pytest.mark.slow
def test_ctrl_c_writes_what_has_been_checked():
    process = start("tune", *custom("tempting"), "channels_last=false", "--json", "out.json")
    until(lambda: "fused_optimizer=true" in (line := process.stdout.readline()) and "adopted" in line)
    process.send_signal(signal.SIGINT)
    text = process.communicate(timeout=60)[0]
    found = json.loads(Path("out.json").read_text())
    assert process.returncode == 1 and "best settings so far" in text and "Traceback" not in text
    assert found["stopped"] and found["speedup"] is None
    assert found["quality"] in ("kept", "guarded")  # by which other settings had won before
    assert trainperf.Settings.load("tuned.yaml").fused_optimizer
    assert all(run.info.status != "RUNNING" for run in stored_runs()[1])


@pytest.mark.slow
def test_the_deadline_ends_a_trial_that_hangs(session):
    hanging = trial(f"{PLANTED_PROJECTS}:failing_when_fused", args={"how": "hangs"}, budget=20)
    found = tune_trial(session, hanging, only("fused_optimizer") | {"fused_optimizer": [False, True]}, pauses.clock())
    assert (
        not found.overrides and not found.finished and session.deadline == float("inf") and not session.launcher._jobs
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batch_size=8,16"], "changes the maths"),
        (["seed=0,1"], "one value for seed"),
        (["objective=sped"], "Did you mean speed?"),
        (["tolerance=5"], "a percentage such as 5%"),
        (["--output", "."], "Cannot write"),
    ],
)
def test_a_wrong_request_is_refused_before_any_training(words, message):
    status, text, _ = command("tune", *words)
    assert status == 2 and message in text and not Path("mlflow.db").exists()


def test_the_headline_tells_the_whole_run_from_the_training():
    found = Tuning(
        settings=trainperf.Settings(cache="disk"),
        overrides=["cache=disk"],
        speedup=5.6,
        speedup_low=5.4,
        speedup_high=5.8,
        quality="kept",
        quality_reason="",
        tolerance=0.01,
        objective="speed",
    )
    assert headline(found) == "5.60x the baseline's speed in training (5.40 to 5.80)."
    found.run_speedup = 4.2
    assert headline(found) == "4.20x for your whole run, and 5.60x in training (5.40 to 5.80)."


def test_the_file_and_the_report_keep_users_text_as_text_and_other_hardware_warns():
    settings = trainperf.Settings(precision="bf16", devices=(0, 2), compile="max-autotune")
    odd = {"recipe.args.name": "<b>a</b>\nthreads: 3\x07\u2028workers: 1"}
    found = Tuning(
        settings=settings,
        overrides=["precision=bf16"],
        added=[Contribution(settings={"precision": "bf16"}, gain=2)],
        quality="kept",
        quality_reason="a\nb: c",
        tolerance=0.01,
        objective="speed",
        workload=odd,
        hardware="8 x Other: #1",
    )
    Path("tuned.yaml").write_text(as_settings_file(found))
    with pytest.warns(UserWarning, match="was tuned for 8 x Other: #1"):
        assert trainperf.Settings.load("tuned.yaml") == settings
    Path("tuned.yaml").write_text(as_settings_file(dataclasses.replace(found, hardware=machine.hardware())))
    assert Composer(None, "tuned.yaml").sweep([], False)[0].trial.settings == settings
    write_tuning(Path("report.html"), found)
    assert "&lt;b&gt;a" in Path("report.html").read_text()


def test_the_labels_of_close_points_do_not_overlap(monkeypatch):
    rng, drawn = random.Random(0), []
    fields = {"label": "", "status": "ok", "outcome": "", "gain": 1, "samples_per_s": 1, "run_id": None}
    trials = [TrialSummary(peak_mb=rng.choice([90, 100]), step_ms=rng.uniform(10, 10.1), **fields) for _ in range(16)]
    monkeypatch.setattr(charts, "_svg", lambda figure: (figure.draw_without_rendering(), drawn.append(figure)))
    charts.speed_against_memory([*trials, TrialSummary(peak_mb=300, step_ms=40, **fields)])
    boxes = [matplotlib.text.Text.get_window_extent(label) for label in drawn[0].axes[0].texts]
    assert len(boxes) == 17 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
