"""Each setting has a case that shows it took effect, and that the weights and buffers match plain Lightning's.

The cases are those of `trainperf selftest`.
"""

import dataclasses
import os
from pathlib import Path

import projects
import pytest
import torch
from helpers import fit

from trainperf import Settings
from trainperf.commands.selftest.cases import CASES
from trainperf.commands.selftest.checks import Devices
from trainperf.commands.selftest.guard import GUARD_CHECKS
from trainperf.commands.selftest.journeys import JOURNEYS
from trainperf.commands.selftest.prove import prove_cases
from trainperf.commands.selftest.runner import NAMES, verdicts

# This needs several launchers. The named test checks the same two things.
ELSEWHERE = {"num_nodes": "supervisor/test_nodes.py::test_two_nodes_make_one_run"}


def test_every_setting_has_a_case():
    for key, place in ELSEWHERE.items():
        file, name = place.split("::")
        source = (Path(__file__).parents[1] / file).read_text()
        assert f"def {name}(" in source and key in source
    covered = {key for case in CASES for key in case.settings} | set(ELSEWHERE)
    covered |= {name.partition("=")[0] for name in GUARD_CHECKS}
    assert covered == {field.name for field in dataclasses.fields(Settings)}
    assert len(set(NAMES)) == len(NAMES)


ON_A_CPU = [
    pytest.param(case.name, marks=[pytest.mark.slow] if "compile" in case.settings else [])
    for case in CASES
    if not case.needs_gpu
]
ON_A_CPU += [pytest.param(name, marks=pytest.mark.slow) for name in GUARD_CHECKS]
ON_A_CPU += [
    pytest.param(name, marks=pytest.mark.exhaustive if "DDP" in name or "tune" in name else pytest.mark.slow)
    for name in JOURNEYS
]


@pytest.mark.parametrize("name", [*ON_A_CPU, "memory matches the allocator"])
def test_takes_effect_and_keeps_parity(name, untracked):
    if name == "accelerator=auto" and torch.cuda.is_available():
        pytest.skip("auto is not the CPU here")
    (verdict,) = verdicts(untracked, Devices("cpu", 0), [name])
    assert verdict.status == "passed", f"{verdict.detail}\n{verdict.traceback}"


def test_the_projects_of_gpu_cases_train_on_a_cpu_and_side_by_side(untracked):
    settings = {"attention": "flash", "precision": "bf16"}, {"threads": 1}
    chosen = [
        next(case for case in CASES if case.name == name)
        for name in ("attention=flash precision=bf16", "compile=max-autotune")
    ]
    cases = [
        dataclasses.replace(case, settings=own, took_effect=lambda *_: True, needs_gpu=False)
        for case, own in zip(chosen, settings, strict=True)
    ]
    proved = list(prove_cases(untracked, Devices("cpu", 0, parallel_trials=2), cases))
    assert [verdict.status for verdict in proved] == ["passed"] * 2, proved


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name, untracked):
    (verdict,) = verdicts(untracked, Devices("cuda", torch.cuda.device_count()), [name])
    if verdict.status == "skipped":
        pytest.skip(verdict.detail)
    assert verdict.status == "passed", f"{verdict.detail}\n{verdict.traceback}"


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "tf32"},
        {"channels_last": True},
        {"checkpointing": "full"},
        {"trim_padding": True},
        {"attention": "math"},
        {"prefetch": 4},
        {"cudnn_benchmark": True},
    ],
    ids=str,
)
def test_a_setting_that_changes_nothing_says_so(settings):
    (key,) = settings
    with pytest.warns(UserWarning, match=f"{key} had no effect"):
        _, trainer = fit(projects.mlp, settings)
    assert list(trainer.no_effect) == [key]
    assert trainer.applied[key] == getattr(Settings(), key)
    assert not torch.backends.cudnn.benchmark


def test_workers_really_load():
    training = os.getpid()

    class Where(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            assert os.getpid() != training
            return torch.zeros(6), 0

    _, trainer = fit(lambda: (projects.mlp()[0], torch.utils.data.DataLoader(Where(), 4)), {"workers": 2})
    assert trainer.global_step == 4
