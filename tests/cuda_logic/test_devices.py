"""Finding, locking and sharing GPUs, against a stand-in for NVML."""

import dataclasses

import pytest
from helpers import trial
from simulated import board, nvml_with

from trainperf import Settings
from trainperf._utils import machine, nvml
from trainperf.records.trial import Recipe, Result, Trial
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.devices import locks_for
from trainperf.supervisor.rounds import why_not_together

EIGHT = [board(f"GPU-{i}f{i}a-77", f"Card {i}") for i in range(8)]
SPLIT = board("GPU-aa", instances=[board("MIG-1", "A100 MIG 1g", 10), None, board("MIG-2", "A100 MIG 3g", 40)])


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, list(range(8))),
        ("", []),
        ("5, 2", [5, 2]),
        ("GPU-6f6a-77,GPU-3f", [6, 3]),
        ("1,-1,2", [1]),
        ("0,9", [0]),
        ("GPU-", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(visible, expected):
    with nvml_with(*EIGHT, visible=visible):
        assert [gpu.name for gpu in nvml.gpus()] == [f"Card {i}" for i in expected]


@pytest.mark.parametrize(("visible", "name", "gigabytes"), [("MIG-2", "3g", 40), ("0", "1g", 10), (None, "1g", 10)])
def test_a_mig_instance_is_a_gpu(visible, name, gigabytes):
    with nvml_with(SPLIT, visible=visible):
        assert [gpu.memory for gpu in nvml.gpus()] == [gigabytes << 30]
        assert machine.hardware().startswith(f"1 x A100 MIG {name}, ") and machine.versions()["driver"] == "580.1"


def locked(*trials):
    return {lock.lock_file for lock in locks_for(list(trials))}


def on_gpu(**settings):
    return trial("mlp", {"accelerator": "auto"} | settings)


def test_slurm_jobs_that_each_see_device_0_do_not_wait_for_each_other():
    def job_on(gpu):
        with nvml_with(gpu, visible="0"):
            return locked(on_gpu())

    assert job_on(EIGHT[2]) == job_on(EIGHT[2]) != job_on(EIGHT[3])


def test_only_the_devices_in_use_are_locked():
    with nvml_with(*EIGHT, visible="3"):
        third = locked(on_gpu())
    with nvml_with(*EIGHT):
        assert locked(on_gpu(devices=[3])) == third and len(third) == 1
        assert [len(locked(on_gpu(devices=devices))) for devices in (None, 4, "auto")] == [1, 4, 8]
        assert len(locked(on_gpu(devices=[3]), on_gpu(devices=2))) == 3
        assert not locked(on_gpu(accelerator="cpu")) & locked(on_gpu(devices="auto"))
        command = Trial(recipe=Recipe.for_command(["python", "train.py"]))
        assert len(locked(command)) == 8
        assert locked(dataclasses.replace(command, settings=Settings(devices=[3]))) == third


@pytest.mark.parametrize(
    ("gpus", "reason"),
    [
        ([board("GPU-a", memory=1, exclusive=True), board("GPU-b")], None),
        ([board("GPU-a"), board("GPU-b", exclusive=True)], "the GPU takes one process at a time"),
        ([board("GPU-a"), board("GPU-b", memory=2)], "they do not fit on the GPU together"),
        ([board("GPU-a"), board("GPU-b", memory=0)], None),
    ],
)
def test_candidates_take_turns_whole_where_their_gpu_cannot_hold_both(gpus, reason):
    result = Result(status="ok", applied={"accelerator": "cuda"}, metrics={"memory/device_mb": 1000})
    with nvml_with(*gpus):
        assert why_not_together([Candidate(on_gpu(devices=[1]), "", result)] * 2) == reason
