import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import command, start

import trainperf


@pytest.mark.slow
def test_it_fails_on_broken_techniques_and_needs_neither_hydra_mlflow_nor_dali():
    copy = Path("copy")
    shutil.copytree(Path(trainperf.__file__).parent, copy / "trainperf")
    missing = ["hydra", "omegaconf", "mlflow", "nvidia.dali"]
    (copy / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({missing}))\n")
    with (copy / "trainperf/techniques/threads.py").open("a") as file:
        file.write("\nthreads = lambda count: None\n")
    with (copy / "trainperf/techniques/channels_last.py").open("a") as file:
        file.write("\n_batch = channels_last_batch\n")
        file.write("channels_last_batch = lambda b, *more: _batch([1.01 * b[0], b[1]], *more)\n")
    words = "channels_last", "threads", "fused_optimizer", "dali", "tune a script"
    process = start("selftest", *words, env=os.environ | {"PYTHONPATH": str(copy.resolve())})
    text = process.communicate(timeout=600)[0]
    content = json.loads(Path("selftest.json").read_text())
    assert content["complete"], text
    checks = {check["name"]: (check["status"], check["detail"].partition(".")[0]) for check in content["checks"]}
    assert {
        name: checks[name] for name in ("channels_last=true", "threads=3", "fused_optimizer=true", "loader=dali")
    } == {
        "channels_last=true": ("failed", "It took effect"),
        "threads=3": ("failed", "The setting did not take effect"),
        "fused_optimizer=true": ("passed", "It took effect"),
        "loader=dali": ("skipped", "loader=dali needs DALI (Linux only)"),
    }, text
    assert checks["tune a script, and exec the result"] == ("skipped", "tune needs hydra and mlflow")
    assert process.returncode == 1 and "2 failed" in text and "failed  threads=3" in text
    assert content["versions"]["torch"]
    assert sorted(path.name for path in Path().iterdir()) == ["copy", "selftest.json"]


def test_an_unknown_name_is_refused():
    status, text, _ = command("selftest", "chanels_last")
    assert status == 2 and "Did you mean channels_last=true?" in text
