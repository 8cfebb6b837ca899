import gzip
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command, examined, searching, trial

import trainperf
from trainperf.analysis.diagnose import bottleneck_of
from trainperf.analysis.findings import faults_in_code
from trainperf.records.evidence import Evidence
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.trial import Result
from trainperf.records.whole_run import WholeRun

PLANTED = Path(__file__).parents[2] / "benchmarks/planted.py"
PLANTED_PROJECTS = Path(__file__).parents[1] / "planted_projects.py"
CASES = runpy.run_path(str(PLANTED))["CASES"]


@pytest.fixture
def examine(untracked):
    def run(name, **settings):
        found = examined(untracked, trial(f"{PLANTED}:{name}", {"threads": 1} | settings))
        typed = Evidence.from_json(found.evidence)
        typed.bandwidth = 1e9  # whether a lost layout is worth naming must not depend on this machine
        assert sum(found.phases.values()) == pytest.approx(found.step_ms)
        shares = {name: ms / found.step_ms for name, ms in found.phases.items()}
        result = Result(status="ok", applied=found.applied)
        return faults_in_code(typed, shares, result, WholeRun.from_json(found.whole_run)), found.evidence

    return run


# What trials of the benchmark's projects measured, in milliseconds: the phases from input to overhead, then the rest.
RECORDED = {
    "slow_data": ([67.65, 0.06, 0.72, 0.66, 1.26, 1.0], {"replayed_ms": 2.13, "loader_ms": 67.94, "kernel_ms": 0.56}),
    "heavy_model": (
        [1.02, 0.05, 39.57, 34.43, 1.12, 1.09],
        {"replayed_ms": 77.66, "loader_ms": 0.37, "kernel_ms": 117.35},
    ),
    "heavy_optimizer": (
        [0.23, 0.04, 5.29, 14.96, 36.11, 2.22],
        {"replayed_ms": 62.48, "loader_ms": 0.43, "kernel_ms": 40.41},
    ),
    "tiny_step": ([0.11, 0.02, 0.12, 0.27, 0.38, 0.42], {"replayed_ms": 0.93, "loader_ms": 0.03, "kernel_ms": 0.06}),
    "slow_sync": (
        [0.18, 0.05, 0.5, 44.94, 0.23, 5.34, 65.22],
        {"replayed_ms": 111.87, "loader_ms": 0.85, "kernel_ms": 13.4},
    ),
}


@pytest.mark.parametrize("name", RECORDED)
def test_the_bottleneck_is_named(name):
    milliseconds, others = RECORDED[name]
    names = "input", "copy", "forward", "backward", "optimizer", "overhead", "communication"
    evidence = Evidence(phases={"communication": 0} | dict(zip(names, milliseconds, strict=False)), **others)
    evidence.samples_per_step = evidence.profiled_samples = 8
    assert bottleneck_of(evidence, 1) == CASES[name][1]


def test_each_pause_is_charged_to_its_own_phase(untracked):
    """A busy machine can only lengthen a sleep, so these bounds always hold. One that went elsewhere would break them."""
    with searching(untracked, trial(f"{PLANTED_PROJECTS}:pausing_in_each_phase", {"threads": 1})) as search:
        model = search.trials.model
    measured = vars(model.step) | {"overhead": model.overhead, "input": model.loader.train.wall}
    for phase, least in {"forward": 10, "backward": 20, "optimizer": 30, "overhead": 40, "input": 48}.items():
        assert 1000 * measured[phase] >= 0.9 * least, measured
    assert model.phases()["input"] > 0 and sum(model.phases().values()) == pytest.approx(model.survey.pace.step)


def test_communication_is_measured_on_several_ranks(untracked):
    found = examined(untracked, trial(f"{PLANTED}:slow_sync", {"threads": 1, "devices": 2}))
    assert found.phases["communication"] > 0 and found.evidence["kernel_ms"] > 0


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_layer_that_drops_channels_last_is_named(channels_last, examine):
    faults, _ = examine("lost_layout", channels_last=channels_last)
    assert [fault.module for fault in faults if "drops channels-last" in fault.message] == ["model.4"]


def test_a_hidden_copy_is_traced_to_its_line(examine):
    (fault,), evidence = examine("hidden_copy", allocator="pooled", fused_optimizer=True)
    path, _, line = fault.line.rpartition(":")
    assert fault.module == "model.1" and "# the hidden copy" in Path(path).read_text().splitlines()[int(line) - 1]
    assert evidence["copies"][0]["mb"] in (16, 32)  # 16 x 512 x 512 floats, and perhaps again in the backward pass


def test_a_leak_is_found_with_its_size(examine):
    (fault,), evidence = examine("leak")
    assert fault.module == "history" and evidence["growth"] == pytest.approx(256 * 512 * 4, rel=0.05)


def test_a_healthy_run_has_no_faults_and_its_flops_ignore_checkpointing(examine):
    for checkpointing in ("none", "full"):
        faults, evidence = examine("healthy", checkpointing=checkpointing, fused_optimizer=True)
        # Two layers, three products each, but the first needs no gradient for its input.
        assert not faults and evidence["flops_per_sample"] == 5 * 2 * 1024 * 1024
    bound = {row["name"]: row["bound"] for row in evidence["operators"]}
    assert bound["mm"] == "compute" and bound["threshold_backward"] == "bandwidth"


@pytest.mark.slow
def test_the_command():
    status, text, content = command("diagnose", "recipe=custom", f"recipe.target={PLANTED}:slow_data", "budget=90")
    assert (status, content["schema"], content["bottleneck"]) == (0, 1, "input"), text
    top = content["findings"][0]
    assert top["overrides"][0].startswith("workers=") and top["gain"] > 1 and top["measured"]
    assert "filling it takes" in content["not_helping"]["cache=disk"]
    assert len(text.splitlines()) <= 30 and "Bottleneck: input" in text
    assert "The bottleneck is input" in Path(content["report"]).read_text()
    assert any(
        event.get("name") == "module: model.0" for event in json.load(gzip.open(content["trace"]))["traceEvents"]
    )


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_describe_layout(make):
    image = make((2, 5, 7, 3))
    turned = trainperf.describe_layout(image.swapaxes(1, 3).swapaxes(2, 3))
    assert (turned.shape, turned.strides, turned.order) == ((2, 3, 5, 7), (105, 1, 21, 3), (0, 2, 3, 1))
    assert (turned.layout, turned.contiguous, turned.is_view) == ("NHWC", False, True)
    plain = trainperf.describe_layout(image)
    assert (plain.layout, plain.contiguous, plain.is_view) == ("NCHW", True, False)
    assert trainperf.describe_layout(image[:, ::2]).layout == "neither"
    assert trainperf.describe_layout(make((2, 1, 5, 5))).layout == "both"


@pytest.mark.parametrize(("waiting", "expected"), [(5, "compute"), (15, "communication")])
def test_communication_is_named_from_a_third_of_the_step(waiting, expected):
    phases = {"input": 0, "copy": 0, "forward": 5, "backward": 15, "optimizer": 0, "overhead": 0}
    evidence = Evidence(phases=phases | {"communication": waiting}, kernel_ms=20, samples_per_step=1)
    assert bottleneck_of(evidence, 1) == expected


def test_the_projects_own_precision_and_share_of_an_epoch_are_kept(untracked):
    arguments = {"precision": "64-true", "limit_train_batches": 0.5}
    asked = trial(f"{PLANTED_PROJECTS}:doubled", {"micro_batch_size": 4}, recipe={"trainer": arguments})
    found = examined(untracked, asked)
    assert found.applied["precision"] == "64-true" and found.evidence["operators"], found.notes


def test_a_step_that_cannot_be_replayed_is_still_timed(untracked):
    found = examined(untracked, trial(f"{PLANTED_PROJECTS}:fetching"))
    assert has_note(found.notes, NoteKind.NOT_MEASURED)
    assert found.evidence["kernel_ms"] is None and found.phases["forward"] > 0


def test_a_step_that_changes_its_batch_can_be_replayed(untracked):
    found = examined(untracked, trial("overwriting", {"micro_batch_size": 4}))
    assert found.evidence["samples_per_step"] == 8 and found.evidence["operators"], found.notes


def test_a_loader_that_queues_for_a_core_is_not_taken_to_wait_on_a_disk(untracked):
    crowd = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        for process in crowd:
            os.sched_setaffinity(process.pid, [core := min(os.sched_getaffinity(0))])
        found = examined(untracked, trial(f"{PLANTED_PROJECTS}:computing_on", {"threads": 1}, {"core": core}))
    finally:
        for process in crowd:
            process.kill()
            process.wait()
    assert not Evidence.from_json(found.evidence).loader_waits
