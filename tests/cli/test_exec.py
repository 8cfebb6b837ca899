import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import distance, free_port

from trainperf.cli.main import main

SCRIPTS = Path(__file__).parents[1] / "worker" / "scripts"


def execute(*words, **options):
    command = [sys.executable, "-m", "trainperf", "exec", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def events(name):
    return [event for event in map(json.loads, Path("record.jsonl").read_text().splitlines()) if event["event"] == name]


@pytest.mark.slow
def test_with_no_settings_the_run_is_the_commands_own(monkeypatch, tmp_path):

    arguments = ["--seed", "3", "--noise", "0.5", "--status", "7"]
    for folder in ("plain", "under_exec"):
        monkeypatch.chdir(shutil.copytree(SCRIPTS, tmp_path / folder))
        if folder == "plain":
            runpy.run_path("everything.py")["main"](arguments)
            monkeypatch.delenv("PL_GLOBAL_SEED")
    ran = execute("--", sys.executable, "everything.py", *arguments)
    assert ran.returncode == 7 and "about to train" in ran.stdout and "trainperf:" not in ran.stderr, ran.stderr
    assert distance(torch.load("final.pt"), torch.load(tmp_path / "plain" / "final.pt")) == 0
    assert sorted(os.listdir("saved")) == sorted(os.listdir(tmp_path / "plain" / "saved"))
    assert "speed/samples_per_s" in Path("notes/notebook.jsonl").read_text()
    (start,) = events("start")
    assert (start["argv"], start["torch_was_loaded"]) == (arguments, False) and events("atexit")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["lightning", "torchrun"])
def test_settings_reach_every_rank(launcher):
    Path("settings.yaml").write_text("version: 1\nprecision: bf16\nthreads: 2\n")
    Path("train.py").write_text(
        "import lightning, torch\n"
        "from ranks import Net, record\n"
        "class Watched(Net):\n"
        "    def on_train_end(self):\n"
        "        record('train', rank=self.global_rank, precision=self.trainer.precision, threads=torch.get_num_threads())\n"
        "trainer = lightning.Trainer(accelerator='gpu', devices=[62, 63], max_steps=2, logger=False)\n"
        "trainer.fit(Watched(), torch.utils.data.DataLoader(torch.randn(16, 2), 4))\n"
    )
    shutil.copy(SCRIPTS / "ranks.py", ".")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    torchrun += ["--master-port", str(free_port())]
    words = [sys.executable, *(torchrun if launcher == "torchrun" else []), "train.py"]
    ran = execute("settings.yaml", "threads=3", "accelerator=cpu", "--", *words)
    assert ran.returncode == 0 and "never called" not in ran.stderr, ran.stderr
    seen = {(event["rank"], event["precision"], event["threads"]) for event in events("train")}
    assert seen == {(0, "bf16-mixed", 3), (1, "bf16-mixed", 3)}


@pytest.mark.slow
def test_a_whole_script_under_a_tuned_file_that_does_not_suit_it():
    workload = '{"model": "other", "parameters": 1000, "batch_size": 4, "batch": []}'
    Path("tuned.yaml").write_text(f"tuned_for: null\nworkload: {workload}\nprecision: tf32\nthreads: 3\n")
    Path("train.py").write_text(
        "import warnings, lightning, torch, projects\n"
        "warnings.simplefilter('ignore')\n"
        "class Watched(projects.Supervised):\n"
        "    def on_train_batch_start(self, batch, index):\n"
        "        print('threads', torch.get_num_threads())\n"
        "        if index == 1:\n"
        "            self.trainer.trainperf.ledger.switch_off('threads', 'it was planted')\n"
        "def fit(model):\n"
        "    trainer = lightning.Trainer(accelerator='cpu', max_steps=2, logger=False, enable_progress_bar=False)\n"
        "    trainer.fit(Watched(model), projects.loaders(6)[0])\n"
        "torch.set_num_threads(1)\n"
        "fit(torch.nn.Linear(6, 4))\n"
        "Watched.on_train_batch_start = lambda *_: print('other', torch.get_num_threads())\n"
        "fit(torch.nn.Linear(6, 5))\n"
        "fit(torch.nn.Linear(7, 4))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ran = execute("tuned.yaml", "tensor_parallel=3", "--", sys.executable, "train.py", env=environment)
    said = "\n".join(line for line in ran.stderr.splitlines() if line.startswith("trainperf: "))
    for part in (
        "applied threads=3",
        "skipped tensor_parallel: tensor_parallel=3 does not divide",
        "skipped precision: TF32 needs",
        "tuned.yaml was tuned for a model of 1,000 parameters, and this one has 28",
        "it was planted",
        "skipped precision, threads: it was tuned for the first fit",
    ):
        assert said.count(part) == 1, ran.stderr
    assert "threads 3" in ran.stdout and "other 1" in ran.stdout and "other 3" not in ran.stdout
    assert ran.returncode == 1 and 'File "' in ran.stderr and "cannot be multiplied" in ran.stderr.splitlines()[-1]


def test_the_process_its_input_signals_and_other_sitecustomize_are_the_commands(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 'mine'\n")
    script = (
        "import os, signal, sys, sitecustomize\n"
        "print(os.getpid(), input(), sitecustomize.MINE, {'torch', 'numpy', 'yaml'} & set(sys.modules), flush=True)\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    command = [sys.executable, "-m", "trainperf", "exec", "preset=low_memory", "--", sys.executable, "-c", script]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    assert process.communicate("typed\n")[0] == f"{process.pid} typed mine set()\n"
    assert process.returncode == -signal.SIGTERM


def test_it_says_when_the_settings_were_not_used():
    unused = execute("precision=bf16", "memory_budget=2GB", "--", sys.executable, "-c", "print(1)")
    assert (unused.returncode, unused.stdout) == (0, "1\n") and "never trained a model" in unused.stderr
    shell = execute("--", "sh", "-c", "exit 3")
    assert shell.returncode == 3 and "sh is not Python" in shell.stderr
    missing = execute("--", "no-such-program")
    assert missing.returncode == 127 and "no-such-program was not found" in missing.stderr


def test_lightning_does_not_load_where_the_hook_could_not():
    """Here the hook fails on a file that hides a module of the standard library."""
    script = "try:\n import pytorch_lightning\nexcept ImportError:\n print('went on')"
    Path("broken").mkdir()
    Path("broken/json.py").write_text("raise ImportError('no json')")
    ran = execute("--", "sh", "-c", f'PYTHONPATH=$PYTHONPATH:broken {sys.executable} -c "{script}"')
    assert ran.returncode == 1 and "trainperf cannot be imported" in ran.stderr and not ran.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precision=bf16", "after --"),
        ("precison=bf16 -- false", "Did you mean precision"),
        ("precision=bf17 -- false", "is not valid"),
        ("precision=fp32,bf16 -- false", "several values"),
        ("max_epochs=3 -- false", "not a setting"),
        ("preset=quick -- false", "low_memory"),
        ("missing.yaml -- false", "Cannot read missing.yaml"),
        ("-m -- false", "Unrecognized arguments: -m"),
        ("batch_size=10 micro_batch_size=4 -- false", "does not split"),
        ("batch_size=9 devices=2 -- false", "does not split"),
        ("-- python -I train.py", "-I"),
    ],
)
def test_mistakes_are_refused_before_the_command_starts(line, message, capsys):
    assert main(["exec", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_collector_pauses_for_large_imports_and_the_scripts_files_are_still_closed():
    Path("timm.py").write_text("import gc; was_collecting = gc.isenabled()")
    script = """
import gc
cycle = [open("log.txt", "w")]
cycle.append(cycle)
import timm
cycle[0].write(f"{timm.was_collecting} {gc.isenabled()}")
"""
    command = [sys.executable, "-m", "trainperf", "exec", "threads=1", "--", sys.executable, "-c", script]
    subprocess.run(command, check=True, timeout=60)
    assert Path("log.txt").read_text() == "False True"


@pytest.mark.slow
def test_a_plain_loop_gets_the_settings_and_loads_no_framework():
    Path("train.py").write_text(
        "import sys, torch\n"
        "model = torch.nn.Conv2d(3, 2, 3)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for images in torch.utils.data.DataLoader(torch.randn(16, 3, 4, 4), 2):\n"
        "    model(images).view(-1).sum().backward()\n"
        "    optimizer.step()\n"
        "print(model.weight.is_contiguous(), {'lightning', 'transformers', 'accelerate'} & sys.modules.keys())\n"
    )
    ran = execute("channels_last=true", "micro_batch_size=1", "--", sys.executable, "train.py")
    assert ran.stdout == "False set()\n", ran.stderr
    assert ran.stderr.splitlines() == [
        "trainperf: applied channels_last=true",
        "trainperf: skipped micro_batch_size: the script's own loop cuts the batches and weighs their losses.",
    ]


def test_a_patch_waits_for_the_end_of_an_import_that_is_under_way():
    Path("outer.py").write_text("import inner\nIS_WHOLE = True\n")
    Path("inner.py").write_text("")
    script = (
        "from trainperf.bootstrap.imports import when_imported\n"
        "when_imported('outer', id)\n"
        "when_imported('inner', lambda _: when_imported('outer', lambda outer: print(outer.IS_WHOLE)))\n"
        "import outer\n"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"
