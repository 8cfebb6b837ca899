import dataclasses
import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import outbox, photo_folder, start, trial
from rich.console import Console

from trainperf.analysis import space
from trainperf.commands.tune.tuner import tune_trial
from trainperf.measure.sketch import sketch
from trainperf.records.equivalence import Equivalence
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.trial import Options, Result
from trainperf.report.sweep import print_sweep
from trainperf.report.tuning import facts
from trainperf.settings import DEFAULTS
from trainperf.supervisor.session import Session

CHECKED = Path(__file__).with_name("checked.py")


def checked(work, function, settings, args=None, task="check", **options):
    name = f"{CHECKED}:{function[1:]}" if function.startswith(":") else function
    result = work(trial(name, settings, args, task=task, save="none", check=True, **options))
    assert result.status == "ok", f"{result.reason}\n{result.traceback}"
    return result


def test_the_setting_at_fault_and_the_cause_are_named_and_shown(work):
    settings = {"fused_optimizer": True, "micro_batch_size": 4, "channels_last": True}
    result = checked(work, "batchnorm_cnn", settings, task="train", max_steps=2)
    outcome = result.equivalence
    assert (outcome.verdict, outcome.at_fault) == ("differs", ["micro_batch_size"]) and "BatchNorm" in outcome.cause
    assert has_note(result.notes, NoteKind.DIFFERENT_TRAINING) and result.metrics["check/weight_error"] > 0.01
    assert Result.from_json(json.loads(json.dumps(result.to_json()))).equivalence == outcome

    others = [dataclasses.replace(result, notes=[], equivalence=each) for each in (Equivalence(verdict="same"), None)]
    out = Console(file=io.StringIO(), width=200)
    print_sweep(out, [result, *others], [])
    rows = [line.rstrip() for line in out.file.getvalue().splitlines() if line.strip()[:2] in ("1 ", "2 ", "3 ")]
    assert all(map(str.endswith, rows, ("differs", "same", "not checked"))) and len(rows) == 3
    assert "Likely cause: BatchNorm" in out.file.getvalue()


def test_it_leaves_the_trials_files_alone_and_runs_no_closing_hook(work):
    marks = outbox()
    result = checked(work, ":writing", {"fused_optimizer": True}, {"marks": str(marks)}, task="train")
    assert result.equivalence.verdict == "same", result.equivalence
    logs = Path(result.folder, "logs")
    assert (logs / "log").read_text() == "epoch\nepoch\n" and torch.load(logs / "step.pt") == 20
    assert sorted(path.name for path in logs.iterdir() if path.is_file()) == ["log", "precious", "step.pt"]
    assert [path.name for path in marks.iterdir()] == ["ended"]


def test_a_step_that_does_not_repeat_itself_is_not_held_against_a_setting(work):
    result = checked(work, ":unseeded_step", {"fused_optimizer": True})
    assert result.equivalence.verdict == "not checked" and "does not repeat itself" in result.equivalence.reason
    assert not has_note(result.notes, NoteKind.DIFFERENT_TRAINING)
    assert checked(work, ":unseeded_step", {"threads": 1}).equivalence.verdict == "same"


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "verdict"), [(1e-4, "same"), (1e-3, "differs")])
def test_a_choice_that_rounding_can_tip_is_not_held_against_a_setting(threshold, verdict, work):
    outcome = checked(work, ":choosing", {"channels_last": True}, {"threshold": threshold}).equivalence
    assert outcome.verdict == verdict and outcome.gradient_error == pytest.approx(1, rel=0.01), outcome


def test_unseeded_weights_and_a_huge_unseeded_data_set(work):
    outcome = checked(work, ":unseeded_data", {"workers": 1, "micro_batch_size": 4}, max_steps=6).equivalence
    assert outcome.verdict == "same" and 0 < outcome.weight_error < 1e-5, outcome


def test_it_shrinks_until_the_plain_side_fits(work):
    outcome = checked(work, ":cramped", {"precision": "bf16"}).equivalence
    assert (outcome.verdict, outcome.left_out) == ("same", {}) and outcome.gradient_error > 0, outcome


def test_the_older_import_with_accumulation_clipping_and_a_schedule_of_the_real_length(work):
    outcome = checked(work, ":older", {"micro_batch_size": 2, "fused_optimizer": True}).equivalence
    assert outcome.verdict == "same" and 0 < outcome.gradient_error < 1e-5, outcome


@pytest.mark.parametrize("name", ["stream", "recurrent", "patient", "late"])
def test_other_shapes_of_project(name, work):
    outcome = checked(work, name, {"micro_batch_size": 4}, max_epochs=2).equivalence
    assert outcome.verdict == "same" and outcome.weight_error < 1e-4, outcome


@pytest.mark.slow
def test_the_image_loader(work, tmp_path):
    arguments = {"root": photo_folder(tmp_path / "photos"), "log": str(tmp_path / "log")}
    settings = {"devices": 2, "micro_batch_size": 1, "loader": "dali", "cache": "ram"}
    outcome = checked(work, "seen", settings, arguments, max_epochs=2).equivalence
    assert (outcome.verdict, outcome.left_out) == ("same", {}), outcome


@pytest.mark.exhaustive
def test_a_command_with_ranks_of_its_own():
    script = Path(__file__).with_name("two_ranks.py")
    overrides = "-m", "micro_batch_size=4", "workers=1", "devices=2,1", "save=none"
    process = start("run", *overrides, "--json", "out.json", "--", sys.executable, script, "group")
    text = process.communicate(timeout=900)[0]
    outcomes = [each["equivalence"] for each in json.loads(Path("out.json").read_text())["trials"]]
    assert process.returncode == 0 and [outcome["verdict"] for outcome in outcomes] == ["same", "same"], text
    assert [list(outcome["left_out"]) for outcome in outcomes] == [[], ["devices"]]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_hook_that_raises_on_one_rank_ends_the_check(rank, work):
    outcome = checked(work, ":failing_on_one_rank", {"devices": 2}, {"rank": rank}).equivalence
    assert outcome.verdict == "not checked" and "one of its ranks failed" in outcome.reason


def tuned(asked, *searched):
    choices = {key: [asked.settings.given().get(key, DEFAULTS[key])] for key in space.SEARCHED if key not in searched}
    with Session(Options()) as session:
        return tune_trial(session, asked, choices, time.monotonic())


@pytest.mark.exhaustive
def test_tune_drops_a_setting_that_changes_the_training_and_checks_the_rest():
    # The guard would find this one first.
    tuning = tuned(trial(f"{CHECKED}:tempting", {"guard": "none"}, budget=120), "channels_last", "fused_optimizer")
    assert tuning.overrides == ["fused_optimizer=true"] and tuning.equivalence.verdict == "same", tuning.notes
    assert any(note.startswith("channels_last=true was dropped") for note in tuning.notes)


@pytest.mark.exhaustive
def test_tune_reports_a_setting_that_has_to_stay(work):
    fixed = tuned(trial("batchnorm_cnn", {"micro_batch_size": 4}, budget=90))
    assert fixed.settings.micro_batch_size == 4 and any("stays since you set it" in note for note in fixed.notes)
    assert any("differs from plain Lightning's, because of micro_batch_size" in text for text in facts(fixed))

    budget = f"{0.6 * work(trial('deep', args={'norm': True})).metrics['memory/peak_mb']}MiB"
    needed = tuned(trial("deep", args={"norm": True}, memory_budget=budget, budget=120), "micro_batch_size")
    assert needed.settings.micro_batch_size and needed.equivalence.at_fault == ["micro_batch_size"]
    assert any("stays since nothing else fits" in note for note in needed.notes)


@pytest.mark.parametrize("shape", [(7,), (1021, 40), (300, 1024)])
def test_a_sketch_preserves_distances(shape):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(shape, generator=generator)
    low_rank = torch.randn(shape[0], *[1] * (len(shape) - 1), generator=generator).expand(shape)
    for change in (low_rank, torch.randn(shape, generator=generator), (tensor == tensor.max()).float()):
        assert np.linalg.norm(sketch(tensor + change) - sketch(tensor)) == pytest.approx(float(change.norm()), rel=0.5)
