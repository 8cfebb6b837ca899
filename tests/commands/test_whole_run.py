"""The survey of a whole run, on costs that are planted as pauses. How close it comes is for the benchmarks."""

import json
import random
import signal
from pathlib import Path

import lightning
import pytest
import torch
from helpers import QUIET, searching, start, stored_runs, trial, until
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from projects import loaders, mlp

from trainperf._utils import pauses
from trainperf.analysis.findings import faults_in_code
from trainperf.analysis.forecast import forecast
from trainperf.analysis.overhead import overhead_findings
from trainperf.analysis.stats import Estimate
from trainperf.commands.diagnose import diagnose_trial
from trainperf.records.applied import Applied
from trainperf.records.evidence import Evidence, LayerLayout
from trainperf.records.trial import WHOLE_RUN_FILE, Result
from trainperf.records.whole_run import Durations, HookCost, RunCounts, WholeRun
from trainperf.worker.lightning.overhead import counts_of, savings

PLANTED_PROJECTS = Path(__file__).parents[1] / "planted_projects.py"
STEP = dict.fromkeys(("forward", "backward", "optimizer"), 0.3)


@pytest.fixture
def surveyed(work):
    def run(function, settings=None, **args):
        asked = trial(f"{PLANTED_PROJECTS}:{function}", settings, args, task="survey")
        result = work(type(asked)(**vars(asked) | {"seconds": 0.5}))
        assert result.status == "ok", f"{result.reason}\n{result.traceback}"
        return WholeRun.from_json(json.loads(Path(result.folder, WHOLE_RUN_FILE).read_text())), result

    return run


def a_run(steps=1000, epochs=10, **fields):
    counts = RunCounts(steps=steps, epochs=epochs, validations=epochs, checkpoints=0, is_known=True)
    return WholeRun(**{"counts": counts, "start_s": 0, "setup_s": 0, "loop": Durations(step=0.01)} | fields)


@pytest.mark.parametrize(
    ("chore", "least", "advice"),
    [
        ("validation", 40, "check_val_every_n_epoch"),
        ("epoch start", 5, "__iter__"),
        ("callbacks", 6, "Plotter.on_validation_end at"),
        ("checkpoints", 6, "every_n_epochs"),
    ],
)
def test_a_costly_chore_is_counted_whole_and_named(chore, least, advice, surveyed):
    run, result = surveyed("with_a_chore", chore=chore)
    assert run.counts == RunCounts(steps=200, epochs=20, validations=20, checkpoints=20, is_known=True)
    assert run.parts()[chore] >= least and result.metric == "val/accuracy" and result.quality is None
    top = max(overhead_findings(run, result.ran), key=lambda finding: finding.gain)
    assert top.part == chore and advice in top.message
    assert not list(Path().glob("lightning_logs")) and not list(Path(result.folder).rglob("*.ckpt"))
    if chore == "callbacks":
        path, _, line = top.line.rpartition(":")
        assert "def on_validation_end" in Path(path).read_text().splitlines()[int(line) - 1]


def test_several_ranks_cut_their_epochs_together(surveyed):
    run, _ = surveyed("with_a_chore", {"devices": 2, "workers": 1}, chore="validation")
    assert run.counts.steps == 200 and run.validation_batches == 50 and run.checkpoint_s > 0


@pytest.mark.parametrize("seed", range(12))
def test_the_counts_are_those_of_a_real_run(seed):
    rng, seen = random.Random(seed), {"epochs": 0, "validations": 0, "checkpoints": 0}
    accumulate, every = rng.choice([1, 1, 2]), rng.choice([1, 1, 2, None])
    arguments = rng.choice([{"max_epochs": rng.randint(1, 4)}, {"max_steps": rng.randint(1, 17), "max_epochs": -1}])
    arguments |= {
        "check_val_every_n_epoch": every,
        "val_check_interval": rng.choice([1.0, 0.5, 2] if every else [4, 8]),
    }
    period = rng.choice([{}, {"every_n_train_steps": 3}])

    def count(what):
        return lambda *_: seen.update({what: seen[what] + 1})

    counting = LambdaCallback(
        on_train_epoch_start=count("epochs"),
        on_validation_end=count("validations"),
        on_save_checkpoint=count("checkpoints"),
    )
    arguments |= {
        "enable_checkpointing": True,
        "callbacks": [counting, ModelCheckpoint(**period)],
        "accelerator": "cpu",
    }
    trainer = lightning.Trainer(**QUIET | arguments, accumulate_grad_batches=accumulate, num_sanity_val_steps=0)
    trainer.fit(mlp()[0], *loaders(6, count=64))
    counts = counts_of(trainer, trainer.global_step, 8 // accumulate, 1, savings(trainer))
    assert (counts.epochs, counts.validations) == (seen["epochs"], seen["validations"]), arguments
    assert counts.checkpoints == pytest.approx(seen["checkpoints"], abs=1), arguments


def test_advice_names_the_argument():
    bar = HookCost(
        name="TQDMProgressBar.on_train_batch_end", line="x.py:1", pace=Durations(step=0.005), is_progress_bar=True
    )
    run = a_run(loop=Durations(step=0.01, epoch=1), logging=Durations(step=0.005), log_every_n_steps=1, hooks=[bar])
    starting, logging, progress = overhead_findings(run, Applied.from_stored({"workers": 2}))
    assert starting.overrides == ["persistent_workers=true"] and starting.gain == pytest.approx(1.5)
    assert "log_every_n_steps=50" in logging.message and "refresh_rate" in progress.message and not progress.line
    assert not overhead_findings(a_run(loop=Durations(step=0.01, epoch=0.1, validation=0.1)), Applied.from_stored({}))


@pytest.mark.parametrize("clears", [True, False])
def test_a_list_that_each_epoch_clears_is_no_leak(clears, surveyed):
    run, result = surveyed("collecting", clears=clears)
    faults = faults_in_code(Evidence(growth=2**21), STEP, result, run)
    assert [fault.module for fault in faults] == ([] if clears else ["outputs"])


def test_growth_that_never_matters_and_a_layout_that_costs_nothing_get_no_advice():
    ok, growing, kept = (
        Result(status="ok"),
        Evidence(growth=2**15),
        {"kept_containers": ["history"], "kept_bytes": 2**15},
    )
    assert not faults_in_code(growing, STEP, ok, a_run(steps=1000, **kept))
    assert faults_in_code(growing, STEP, ok, a_run(steps=10**6, **kept))

    def layouts(size):
        row = {"type": "", "takes": "NHWC", "returns": "NCHW", "bytes": size}
        rows = [
            LayerLayout(module=name, lost=name == "norm", convolution=name == "conv", **row)
            for name in ("norm", "conv")
        ]
        fields = {"samples_per_step": 8, "profiled_samples": 8, "phases": {"forward": 100}, "bandwidth": 1e10}
        return Evidence(layouts_if_channels_last=rows, **fields)

    assert not faults_in_code(layouts(10**4), STEP, ok) and faults_in_code(layouts(10**7), STEP, ok)[0].gain > 1.05


def test_the_whole_run_gains_less_than_its_steps_and_begins_with_empty_caches():
    before = a_run(start_s=5, loop=Durations(step=0.01, validation=1))
    after = a_run(setup_s=1, guard_s=0.5, loop=Durations(step=0.005, validation=1))
    found = forecast(0.01, Estimate(2, 1.9, 2.1), [(before, after)], setup_seconds=2)
    assert found.training.value == 2 and found.recurring.value == pytest.approx(20 / 15)
    assert (found.baseline_seconds, found.seconds) == pytest.approx((25, 23.5))
    # A gain that lies only between the epochs is shown too.
    assert (
        forecast(0.01, Estimate(1, 0.95, 1.05), [(a_run(loop=Durations(step=0.01, epoch=1)), a_run())]).recurring.low
        > 1
    )


def test_a_project_that_needs_whole_validations_is_still_tuned_on_its_steps(session):
    with searching(session, trial(f"{PLANTED_PROJECTS}:with_a_chore", args={"chore": "whole validation"})) as search:
        assert search.baseline.ok and search.run_steps == 200 and search.candidate({"fused_optimizer": True}).parts
    assert "some batches are missing" in search.notes[0] and not search.baseline.survey.pace.validation


@pytest.mark.slow
def test_diagnose_shows_what_it_has_when_its_budget_ends(session):
    # This hangs once its first steps have been timed.
    found = diagnose_trial(session, trial(f"{PLANTED_PROJECTS}:stalling", budget=12), pauses.clock())
    assert found.phases["forward"] > 0 and any("not measured" in note for note in found.notes)
    assert not session.launcher._jobs


@pytest.mark.exhaustive
def test_diagnose_shows_what_it_has_after_ctrl_c():
    process = start(
        "diagnose", "recipe=custom", f"recipe.target={PLANTED_PROJECTS}:stalling", "budget=600", "--json", "out.json"
    )
    until(lambda: list(Path().glob("trainperf-runs/*/stalled")))
    process.send_signal(signal.SIGINT)
    text = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "Bottleneck: " in text and "Stopped early" in text, text
    assert json.loads(Path("out.json").read_text())["stopped"]
    assert all(run.info.status != "RUNNING" for run in stored_runs()[1])


@pytest.mark.gpu
def test_on_a_gpu_a_chore_is_timed_on_the_devices_own_clock(surveyed):
    run, result = surveyed("with_a_chore", {"accelerator": "cuda"}, chore="callbacks")
    assert torch.cuda.is_available() and result.ran.on_gpu and run.parts()["callbacks"] >= 5.5
