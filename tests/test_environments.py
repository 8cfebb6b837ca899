"""A separate install drives commands in other environments: with only torch, or with versions outside the range."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from helpers import distance, start, stored_runs
from packaging.requirements import Requirement

from trainperf._utils import optional, versions
from trainperf.errors import Unsupported

SCRIPT = """
import importlib.util, json, sys, time
import torch
from torch import nn

class Slow(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(256, 8)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(float(sys.argv[1]))
        return self.x[index], self.x[index, :1].sin()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(Slow(), 8, shuffle=True)
for epoch in range(int(sys.argv[2])):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
torch.save(model.state_dict(), "final.pt")
tools = "numpy PIL torchvision yaml psutil platformdirs pynvml cloudpickle lightning mlflow hydra".split()
print(json.dumps([sys.path, [name for name in tools if name in sys.modules or importlib.util.find_spec(name)]]))
"""


def environment(folder, *names):
    """A Python that has links to these distributions and their requirements, and nothing else."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        found = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for need in map(Requirement, found.requires or ()):
            if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(need)
    return str(folder / "bin" / "python")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("bare"), "torch")


def drive(*words, **options):
    process = start(*words, **options)
    text = process.communicate(timeout=900)[0]
    return process.returncode, text


def execute(*words, **options):
    words = [sys.executable, "-m", "trainperf", "exec", *words]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def test_the_worker_side_imports_other_libraries_through_optional():
    root = Path(optional.__file__).parents[1]
    folders = (
        "_utils",
        "bootstrap",
        "core",
        "data",
        "integrations",
        "measure",
        "records",
        "sandbox",
        "techniques",
        "worker",
    )
    # These are only for build functions, or for the supervisor.
    exempt = (
        "worker/selftest/",
        "data/image_folder/module.py",
        "_utils/yaml_file.py",
        "_utils/config_limits.py",
        "_utils/interpolation.py",
    )
    direct = re.compile(
        r"^(?:import|from) (?:numpy|PIL|torchvision|psutil|yaml|platformdirs|pynvml|scipy)\b", re.MULTILINE
    )
    files = [root / "settings.py", *(file for folder in folders for file in (root / folder).rglob("*.py"))]
    importers = [str(file.relative_to(root)) for file in files if direct.search(file.read_text())]
    assert [name for name in importers if not name.startswith(exempt)] == []


@pytest.mark.slow
def test_exec_with_only_torch_shows_the_script_nothing_of_the_tool(bare):
    Path("train.py").write_text(SCRIPT)
    plain = subprocess.run([bare, "train.py", "0", "2"], capture_output=True, text=True, check=True)
    expected = torch.load("final.pt")
    settings = "workers=1", "fused_optimizer=true", "cache=ram", "transforms=fused"
    ran = execute(*settings, "--", bare, "train.py", "0", "2")
    assert ran.returncode == 0 and ran.stdout == plain.stdout and json.loads(ran.stdout)[1] == [], ran.stderr
    assert "numpy is not installed" in ran.stderr and "workers=1" in ran.stderr and "Traceback" not in ran.stderr
    assert distance(torch.load("final.pt"), expected) < 1e-6


@pytest.mark.exhaustive
def test_bench_with_only_torch_records_the_commands_versions(bare):
    Path("train.py").write_text(SCRIPT)
    status, text = drive("bench", "workers=1", "--", bare, "train.py", "0", "2")
    assert status == 0 and stored_runs()[1], text
    for run in stored_runs()[1]:
        assert run.data.tags["status"] == "ok"
        assert {"version.torch", "version.lightning", "version.dali"} & run.data.tags.keys() == {"version.torch"}
    assert not Path("final.pt").exists()


@pytest.mark.slow
def test_tune_with_only_torch(bare):
    """The loader sleeps, so workers win however slow the machine is."""
    Path("train.py").write_text(SCRIPT)
    status, text = drive("tune", "budget=120", "--", bare, "train.py", "0.005", "50")
    assert status == 0 and re.search(r"^workers: [1-9]", Path("tuned.yaml").read_text(), re.MULTILINE), text


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["exec", "bench"])
def test_a_project_that_has_only_the_older_import_of_lightning(tmp_path, task):
    python = environment(tmp_path / "venv", "pytorch-lightning")
    Path("train.py").write_text(
        "import pytorch_lightning as pl, torch\n"
        "class Net(pl.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer = torch.nn.Linear(2, 2)\n"
        "    def training_step(self, batch, index):\n"
        "        return self.layer(batch).square().mean()\n"
        "    def configure_optimizers(self):\n"
        "        return torch.optim.SGD(self.parameters(), 0.1)\n"
        "pl.Trainer(max_epochs=2, logger=False).fit(Net(), torch.utils.data.DataLoader(torch.randn(64, 2), 4))\n"
    )
    status, text = drive(task, "workers=1", "precision=bf16", "--", python, "train.py")
    assert status == 0 and "workers=1" in text and "Traceback" not in text, text


def with_library(name, **files):
    """Environment variables under which a made-up package takes the library's place."""
    Path("site", name).mkdir(parents=True)
    for file, text in files.items():
        Path("site", name, f"{file}.py").write_text(text)
    return os.environ | {"PYTHONPATH": os.path.abspath("site")}


def test_exec_on_a_torch_that_is_too_old_trains_as_written():
    variables = with_library("torch", __init__="", version="__version__ = '2.5.1+cu121'")
    ran = execute("workers=1", "--", sys.executable, "-c", "import torch; print('trained')", env=variables)
    assert (ran.returncode, ran.stdout) == (0, "trained\n")
    (line,) = ran.stderr.splitlines()
    assert "needs torch 2.6 or later, and this is 2.5.1+cu121" in line and "as it is written" in line


def test_exec_on_a_lightning_that_is_too_old_trains_as_written():
    source = "__version__ = '1.9.5'\nclass Trainer:\n    def fit(self):\n        print('trained')"
    script = "import pytorch_lightning as pl; pl.Trainer().fit(); pl.Trainer().fit()"
    ran = execute(
        "devices=2", "--", sys.executable, "-c", script, env=with_library("pytorch_lightning", __init__=source)
    )
    assert (ran.returncode, ran.stdout) == (0, "trained\n" * 2)
    (line,) = ran.stderr.splitlines()
    assert "needs pytorch_lightning 2.1 or later, and this is 1.9.5" in line


@pytest.mark.slow
def test_a_trial_on_a_torch_that_is_too_old_ends_with_the_reason():
    variables = with_library("torch", __init__="", version="__version__ = '2.5.1'")
    status, text = drive("bench", "--", sys.executable, "-c", "import torch; open('trained', 'w')", env=variables)
    assert status and "needs torch 2.6 or later" in text and "Traceback" not in text and not Path("trained").exists()


def test_a_newer_version_is_named_and_a_build_on_the_way_to_the_oldest_will_do():
    assert versions.untested({"torch": torch.__version__, "python": "3.99.0"}) is None
    assert "torch 3.0.0 or lightning 2.99.1." in versions.untested({"torch": "3.0.0", "lightning": "2.99.1"})
    assert versions.why_too_old("torch", "2.6.0a0+df5bbc0") is None and versions.why_too_old("torch", "1.13.1")


def test_the_oldest_versions_are_those_that_are_tested():
    script = (Path(__file__).parents[1] / "scripts" / "test-oldest").read_text()
    for name, ((major, minor), _) in versions.SUPPORTED.items():
        assert f"{name.replace('_', '-')}=={major}.{minor}.0" in script


def test_a_stand_in_matches_nothing_and_makes_a_setting_step_aside():
    absent = optional._load("no_such_library.part")
    assert not absent and not isinstance(1, absent.ndarray | absent.random.Generator | None)
    with pytest.raises(Unsupported, match="no_such_library is not installed"):
        absent.zeros(1)
