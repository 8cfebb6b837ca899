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
