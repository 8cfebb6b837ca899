"""Conclusions follow from what really ran, from the metric's real direction, and from seeds that really differ."""

import io
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

import trainperf
from trainperf import Settings
from trainperf._utils import machine
from trainperf.analysis import space
from trainperf.analysis.differences import can_differ, overrides_from
from trainperf.analysis.findings import suggest_settings
from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.quality import Check, QualityCriterion
from trainperf.records.applied import Applied
from trainperf.records.evidence import Evidence
from trainperf.records.notes import Note, NoteKind, has_note, kind_of
from trainperf.records.trial import Options, Recipe, Result, Trial
from trainperf.report.comparison import as_markdown
from trainperf.report.sweep import print_sweep
from trainperf.report.tuning import as_settings_file, exec_line, facts
from trainperf.supervisor.session import Session
from trainperf.tracking import history

COMMAND = Recipe.for_command(["python", "train.py"])
FUNCTION = Recipe(name="custom", target="train:build")


def result(speed=100, quality=0.5, given=None, ran=None, seed=0, recipe=COMMAND, **fields):
    """`ran` holds the project's own choices, which `given` overrides."""
    trial = Trial(recipe=recipe, settings=Settings(**given or {}), options=Options(seed=seed))
    return Result(
        status="ok",
        label="a run",
        config=trial.config(),
        given=list(trial.settings.given()),
        applied=Applied.from_stored((ran or {}) | (given or {})).as_dict(),
        metrics={"speed/samples_per_s": speed * (1 + seed / 100), "val_SMAPE": quality},
        metric="val_SMAPE",
        **{"goal": "min"} | fields,
    )


def seeds(*args, **fields):
    return [result(*args, seed=seed, **fields) for seed in range(3)]


def compared(*runs, **options):
    return compare_runs([("", [run for listed in runs for run in listed])], **options)


def table(results):
    out = Console(file=io.StringIO(), width=200)
    print_sweep(out, results, [{"row": str(number)} for number in range(len(results))])
    return out.file.getvalue()


@pytest.mark.parametrize("recipe", [COMMAND, FUNCTION])
def test_a_default_that_overrides_the_project_is_a_setting_of_its_own(recipe):
    project = {"ran": {"precision": "bf16"}, "recipe": recipe}
    plain, full = seeds(100, **project), seeds(200, given={"precision": "fp32"}, **project)
    comparison = compared(full, plain)
    assert [(row.runs, row.verdict) for row in comparison.rows] == [(3, "baseline"), (3, "faster")]
    assert comparison.overrides == ["precision=fp32"] and comparison.rows[0].label != comparison.rows[1].label
    assert overrides_from(full[0], plain[0]) == ["precision=null"]


def test_a_default_that_the_project_has_anyway_changes_nothing():
    plain, restated = result(), result(200, given={"precision": "fp32"})
    assert not can_differ(plain, restated) and overrides_from(plain, restated) == []
    assert can_differ(plain, result(200))  # a run against its repeat is judged by its figures


def test_runs_that_ran_otherwise_are_never_pooled():
    rows = compared(seeds(100, ran={"workers": 0}), seeds(300, ran={"workers": 4})).rows
    assert [(row.label, row.runs) for row in rows] == [("applied.workers=0", 3), ("applied.workers=4", 3)]


def test_tune_starts_from_the_projects_own_choices(monkeypatch):
    monkeypatch.setattr(machine, "cpu_supports", lambda _: False)
    monkeypatch.setattr(machine, "cores", lambda: 8)

    def moves(key, batch_norm=False, **ran):
        facts = space.WorkloadProfile(loader_waits=True, batch_norm=batch_norm)
        return space.moves(key, space.SearchState(Applied.from_stored(ran), facts), {})

    assert moves("precision", precision="bf16") == moves("precision", precision="64-true") == [{"precision": "fp32"}]
    assert {"precision": "bf16"} not in moves("precision", precision="bf16", accelerator="cuda")
    assert [move["workers"] for move in moves("workers", workers=4, devices=2)] == [0, 2, 16]
    assert moves("strategy", devices=2) == [{"strategy": "fsdp"}]
    assert moves("micro_batch_size", devices=2, batch_size=32, micro_batch_size=8)[0] == {"micro_batch_size": 16}
    assert moves("micro_batch_size", batch_size=32, micro_batch_size=32) == [{"micro_batch_size": 16}]
    assert "BatchNorm" in moves("micro_batch_size", batch_norm=True, batch_size=32, micro_batch_size=32)


@pytest.mark.parametrize(
    ("ran", "best", "suggested"),
    [("64-true", "fp32", "fp32"), ("bf16", "fp32", "fp32"), ("bf16", "bf16", None), ("fp32", "bf16", "bf16")],
)
def test_diagnose_starts_from_the_projects_own_precision(ran, best, suggested):
    shares = {"input": 0, "communication": 0, "optimizer": 0, "forward": 0.4, "backward": 0.6}
    listed = suggest_settings(
        Evidence(best_precision=best), shares, "compute", Applied.from_stored({"precision": ran}), Settings()
    )
    precisions = [suggestion.changes for suggestion in listed if "precision" in suggestion.changes]
    assert precisions == ([{"precision": suggested}] if suggested else [])


@pytest.mark.parametrize(
    ("goal", "said"), [("min", "val_SMAPE: lower is better"), ("max", "higher is better"), (None, "recipe.goal=min")]
)
def test_the_direction_is_always_printed(goal, said):
    runs = seeds(goal=goal)
    tuning = trainperf.Tuning(
        settings=Settings(),
        overrides=[],
        quality="kept",
        quality_reason="these are the baseline's own settings",
        metric="val_SMAPE",
        goal=goal,
        tolerance=0.01,
        objective="speed",
    )
    assert said in table(runs) and said in as_markdown(compared(runs)) and said in facts(tuning)[0]


@pytest.mark.parametrize("quality", [0.25, 0.75])
def test_an_unknown_direction_is_never_guessed(quality):
    runs = seeds(goal=None), seeds(200, quality, {"workers": 2}, goal=None)
    comparison = compared(*runs)
    assert comparison.overrides == [] and "recipe.goal" in comparison.recommendation
    assert comparison.rows[1].quality == quality and comparison.target is None
    assert not any(row.pareto for row in comparison.rows)
    with pytest.raises(trainperf.ConfigError, match=r"recipe\.goal"):
        compared(*runs, limits={"worse": 0.01})
    assert trainperf.compare(*runs, goal="min").overrides == (["workers=2"] if quality < 0.5 else [])

    criterion = QualityCriterion(metric="val_SMAPE", goal=None, tolerance=0.01, whole_run=True)
    moved = Check(verdict="unchecked", reason="", baseline=[0.5] * 3, values=[quality] * 3)
    still = replace(moved, values=[0.5] * 3)
    assert criterion.update(moved) and (moved.verdict, moved.rejected) == ("inconclusive", True)
    assert criterion.update(still) and (still.verdict, still.rejected) == ("inconclusive", False)


def test_seeds_that_trained_alike_count_as_one():
    runs = seeds(seed_digest="a"), seeds(200, given={"workers": 2}, seed_digest="a")
    comparison = compared(*runs)
    row = comparison.rows[1]
    assert (row.quality_diff, row.quality_low) == (0, None) and "kept" not in comparison.recommendation
    assert has_note(row.notes, NoteKind.SAME_SEED) and "seed=0,1,2 trained alike" in table(runs[0])
    differing = [[replace(run, seed_digest=str(run.config["seed"])) for run in listed] for listed in runs]
    assert "kept" in compared(*differing).recommendation and "alike" not in table(differing[0] + differing[1])


def test_no_speedup_is_shown_between_workloads():
    short, long = (replace(FUNCTION, args={"length": length}) for length in (32, 128))
    runs = [result(21.8, recipe=short), result(8.67, recipe=long), result(17.34, recipe=long, given={"workers": 2})]
    text = table(runs)
    assert "1.00x" not in text and "0.40x" not in text and "2.00x #2" in text
    assert "1.00x" in table(runs[1:])
    comparison = trainperf.compare(runs[:2])
    shown = as_markdown(comparison) + Path(comparison.report).read_text()
    assert "0.40x" not in shown and "other work" in shown and "length 128 against 32" in shown


def test_changes_to_the_training_are_in_the_remarks():
    notes = [Note("precision=fp32 overrides bf16.", NoteKind.OVERRIDE), Note("Differs.", NoteKind.DIFFERENT_TRAINING)]
    runs = [result(), result(seed=1, notes=notes)]
    for text in (table(runs), as_markdown(compared(runs))):
        assert all(note in text for note in notes)


def test_a_run_comes_back_from_mlflow_typed():
    notes = [Note("é" * 9000, NoteKind.BATCH_NORM), Note("Short.", NoteKind.OVERRIDE)]
    outcome = result(ran={"precision": "64-true", "workers": 4}, notes=notes, seed_digest="abc", goal=None)
    trial = Trial(recipe=Recipe.for_command(["python", "t.py", "--api-key", "k3y"]), settings=Settings(loader="torch"))
    with Session(Options()) as session:
        stored = session.close_trial(session.open(trial, "a run"), trial, outcome)
        session.add_metrics(stored, {"speed/scaling_efficiency": 0.5})
        ((_, (run,)),) = history.load_sources(["trainperf"], session.tracker)
    assert run.applied == outcome.applied and run.asked == {"loader": "torch"}
    assert (run.seed_digest, run.goal, run.metrics["speed/scaling_efficiency"]) == ("abc", None, 0.5)
    assert list(map(kind_of, run.notes)) == [NoteKind.BATCH_NORM, NoteKind.OVERRIDE] and run.notes[1] == "Short."
    assert not [path for path in Path().rglob("*") if path.is_file() and b"k3y" in path.read_bytes()]


def test_the_exec_line_is_exact():
    words = ["python", "train.py", "--name", "two  spaces", "tags=[a,b]", "it's"]
    line = exec_line("my file.yaml", shlex.join(words))
    assert shlex.split(line) == ["trainperf", "exec", "my file.yaml", "--", *words]
    tuning = trainperf.Tuning(
        settings=Settings(precision="fp32"),
        overrides=["precision=fp32"],
        workload={"command": shlex.join(words)},
        quality="kept",
        quality_reason="",
        tolerance=0.01,
        objective="speed",
    )
    Path("tuned.yaml").write_text(as_settings_file(tuning, "my file.yaml"))
    assert f"# To train with it: {line}\n" in Path("tuned.yaml").read_text()
    assert Settings.load("tuned.yaml").given() == {"precision": "fp32"}
