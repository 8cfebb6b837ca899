"""Ranks that are added to a script for one device. The script runs in a process of its own, which can be forked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("one_device_script.py")


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param("forked data_that_differs stream errors split_validation pickled", marks=pytest.mark.slow),
        pytest.param("fsdp tensor_parallel", marks=pytest.mark.exhaustive),
    ],
)
def test_the_script_has_one_dataset_and_runs_once(cases):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    environment |= {"PYTHONPATH": str(SCRIPT.parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, SCRIPT, *cases.split()]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr
    assert Path("passed").read_text().split() == cases.split()


ASKS_FOR_ITS_RANK = """
import json, random, lightning, numpy, projects, torch
from helpers import QUIET

drawn = [random.random(), numpy.random.rand(), numpy.random.default_rng().random(), float(torch.rand(())), hash("a")]
module, *loaders = projects.mlp()
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **QUIET)
trainer.fit(module, *loaders)
with open(f"rank{trainer.global_rank}.json", "w") as file:
    json.dump([drawn, [weight.tolist() for weight in module.parameters()]], file)
trainer.strategy.barrier()
"""


@pytest.mark.slow
def test_a_script_that_asks_for_its_rank_runs_in_each_with_the_same_numbers():
    Path("train.py").write_text(ASKS_FOR_ITS_RANK)
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "trainperf", "exec", "devices=2", "--", sys.executable, "train.py"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert Path("rank0.json").read_text() == Path("rank1.json").read_text()
