"""The real commands, in front of a project that holds an earlier run's results."""

import json
import signal
import sys
from pathlib import Path

import lmdb
import psutil
import pytest
from helpers import alive, until

TRAINPERF = (sys.executable, "-m", "trainperf")
RESULTS = ("metrics.json", "best.pt", "model.safetensors", "scripted.pt", "predictions.h5", "seen-0.txt")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def before(machine, server):
    machine.write({f"results/{name}": "a week's work" for name in RESULTS} | {"checkpoints/last.ckpt": "a week's work"})
    machine.write({"train.py": (Path(__file__).with_name("scripts") / "project.py").read_text()})
    lmdb.open(str(machine.project / "results/features")).close()
    return machine.files()


def sweep(machine, *words):
    """The trials' logs."""
    text = machine.run(*TRAINPERF, "run", "--json", "trainperf-runs/out.json", "-m", *words)
    trials = json.loads((machine.project / "trainperf-runs/out.json").read_text())["trials"]
    assert {trial["status"] for trial in trials} == {"ok"}, text
    return [Path(trial["folder"], "log.txt").read_text() for trial in trials]


def leftovers(machine):
    return [path.name for path in machine.temp.glob("trainperf*") if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("mechanism", "user"),
    [
        ("overlay", "current"),
        pytest.param("landlock", "ordinary", marks=pytest.mark.exhaustive),
        pytest.param("overlay", "ordinary", marks=slow),
        pytest.param("landlock", "current", marks=slow),
    ],
)
@pytest.mark.slow
def test_ranks_workers_and_the_check_change_nothing_and_download_once(mechanism, machine, server, before):
    logs = sweep(machine, f"sandbox={mechanism}", "devices=1,2", "--", sys.executable, "train.py", "2")
    assert all("found: a week's work" in log and "read back" in log for log in logs)  # nor the trial before's results
    assert sorted(server) == ["GET /before-fit", "GET /in-prepare-data", "GET /in-train-dataloader"]
    assert machine.files() == before and not leftovers(machine)


@slow
@pytest.mark.parametrize("mechanism", ["overlay", "landlock"])
def test_a_build_function_changes_nothing_and_downloads_once(mechanism, machine, server, before):
    function = ["recipe=custom", "recipe.target=train.py:build"]
    logs = sweep(machine, f"sandbox={mechanism}", *function, "seed=0,1", "check=false")
    assert all("found: a week's work" in log and "read back" in log for log in logs)
    assert sorted(server) == ["GET /in-build", "GET /in-prepare-data", "GET /in-train-dataloader"]
    assert machine.files() == before


@slow
@pytest.mark.parametrize(
    ("arguments", "downloads"), [([], 1), pytest.param(["--needs-new-folder"], 2, marks=exhaustive)]
)
def test_a_second_start_finds_the_downloads_unless_it_refuses_to_run_twice(
    arguments, downloads, machine, server, before
):
    sweep(machine, "seed=0,1", "check=false", "--", sys.executable, "train.py", "1", *arguments)
    assert server.count("GET /before-fit") == downloads and machine.files() == before


@slow
@pytest.mark.parametrize(("mechanism", "user"), [("overlay", "ordinary"), ("landlock", "current")])
def test_kill_9_changes_nothing_and_leaves_nothing(mechanism, machine, before):
    words = ["run", f"sandbox={mechanism}", "devices=2", "--", sys.executable, "train.py", "1000000"]
    with machine.start(*TRAINPERF, *words) as command:
        try:
            until(
                lambda: any("read back" in log.read_text() for log in machine.project.glob("trainperf-runs/*/log.txt"))
            )
            processes = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal.SIGKILL)
    until(lambda: not alive(processes), 30)
    assert machine.files() == before and not leftovers(machine)


PLAIN_LOOP = """
import atexit, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
optimizer.step()  # as scripts do to quieten a scheduler
torch.save(model.state_dict(), "out/checkpoint-1000/model.pt")
try:
    while True:
        model(torch.ones(2)).backward()
        optimizer.step()
finally:
    print("the script went on")
"""
HUGGING_FACE = """
import transformers
class SaveAtOnce(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        trainer.state.global_step = 2000
        trainer._save_checkpoint(trainer.model, None)
        import glob; print("checkpoints:", glob.glob("checkpoint-*", root_dir="out"))
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
arguments = transformers.TrainingArguments("out", save_steps=1, save_total_limit=1, report_to=[], use_cpu=True, push_to_hub=True, hub_model_id="me/model")
samples = [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[SaveAtOnce()])
trainer.train()
print("the script went on")
"""


@slow
@pytest.mark.parametrize("mechanism", ["overlay", "landlock"])
@pytest.mark.parametrize("script", [PLAIN_LOOP, HUGGING_FACE], ids=["plain", "hugging_face"])
def test_a_scripts_own_loop_harms_nothing_and_ends_with_its_training(script, mechanism, machine, server):
    machine.write({"train.py": script, "out/checkpoint-1000/model.pt": "a week's work"})
    before = machine.files()
    text = machine.run(*TRAINPERF, "run", f"sandbox={mechanism}", "max_steps=4", "--", sys.executable, "train.py")
    log = "".join(path.read_text() for path in machine.project.glob("trainperf-runs/*/log.txt"))
    assert script is PLAIN_LOOP or "checkpoints: ['checkpoint-2000']" in log
    assert "the script went on" not in log + text and machine.files() == before and not server


# As in a container: without a user of its own in its namespace, a process can make no further one.
WITHOUT_NAMESPACES = "import ctypes; assert ctypes.CDLL(None).unshare(0x10000000) == 0\n"
# A process can have only sixteen Landlock rulesets.
WITHOUT_LANDLOCK = """
from trainperf.sandbox import landlock, state
for _ in range(16):
    landlock.enter(state.Sandbox("landlock", "/", "/", []))
"""
BECOME_THE_COMMAND = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


def test_a_container_gets_landlock_and_a_denied_write_is_explained(machine):
    machine.write({"train.py": "import subprocess; subprocess.run('echo new > best.pt', shell=True, check=True)"})
    machine.write({"best.pt": "old"})
    container = (sys.executable, "-c", WITHOUT_NAMESPACES + BECOME_THE_COMMAND)
    text = machine.run(*container, *TRAINPERF, "run", "--", sys.executable, "train.py", status=1)
    assert "The sandbox denies writes by programs" in " ".join(text.split())
    assert (machine.project / "best.pt").read_text() == "old"


@slow
def test_where_nothing_can_protect_the_files_no_trial_runs_unless_the_user_says_so(machine):
    machine.write({"train.py": "open('best.pt', 'w').write('new'); print('it ran')", "best.pt": "old"})
    bare = (sys.executable, "-c", WITHOUT_NAMESPACES + WITHOUT_LANDLOCK + BECOME_THE_COMMAND, *TRAINPERF, "run")
    text = machine.run(*bare, "--", sys.executable, "train.py", status=2)
    assert "sandbox=python" in text and "it ran" not in text
    for choice, content in (("python", "old"), ("off", "new")):
        assert "it ran" in machine.run(*bare, f"sandbox={choice}", "--", sys.executable, "train.py", status=1)
        assert (machine.project / "best.pt").read_text() == content
