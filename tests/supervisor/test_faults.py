"""Kills, outages, full disks and other commands: finished work is kept, and the store tells the truth."""

import contextlib
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from helpers import alive, command, custom, distance, free_port, photo_folder, start, stored_runs, trial, until
from projects import hold_file

from trainperf._utils import machine
from trainperf.tracking.secrets import hide, secrets_in

# The second trial stops in its second epoch for as long as `hold_file` exists.
HELD = "run", "-m", *custom("faulty", fault="null,hold", workers=1), "max_epochs=3"


def hold(*more):
    hold_file().touch()
    process = start(*HELD, *more)
    until(lambda: len(list(Path().glob("trainperf-runs/*/resume.ckpt"))) == 1 and finished() == 1)
    time.sleep(1)
    return process, psutil.Process(process.pid).children(recursive=True)


def finished():
    return len(list(Path().glob("trainperf-runs/*/result.json")))


def states(**where):
    return [(run.info.status, run.data.tags["status"]) for run in stored_runs(**where)[1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.exhaustive)])
def test_stopping_ends_everything_and_prints_what_finished(name):
    process, family = hold("devices=2", "accelerator=cpu")
    process.send_signal(getattr(signal, name))
    text = process.communicate(timeout=60)[0]
    assert (
        process.returncode == 1 and "Stopped after 1 of 2" in text and "samples/s" in text and "Traceback" not in text
    )
    assert len(family) >= 6 and not alive(family)
    assert states() == [("FINISHED", "ok"), ("KILLED", "interrupted")]


@pytest.mark.slow
def test_after_sigkill_the_next_command_closes_the_run_and_resume_carries_on():
    process, family = hold()
    assert command("compare")[0] == 0
    assert states()[1][0] == "RUNNING"  # it is alive, so it is left alone
    process.kill()
    process.communicate()
    until(lambda: not alive(family), 20)
    hold_file().unlink()
    status, text, content = command(*HELD, "resume=true")
    assert status == 0 and "skipped" in text and "continuing from its last checkpoint" in text
    assert states() == [("FINISHED", "ok"), ("KILLED", "interrupted"), ("FINISHED", "ok")]
    unbroken, resumed = (dict(torch.load(trial["checkpoint"])["state_dict"]) for trial in content["trials"])
    assert distance(unbroken, resumed) == 0


@contextlib.contextmanager
def mlflow_server(port):
    words = f"-m mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///server.db"
    lean = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([sys.executable, *words.split()], env=os.environ | lean, start_new_session=True, **quiet)

    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)

    try:
        until(answers)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_that_is_down_at_the_start():
    status, text, _ = command("run", f"tracking_uri=http://me:hunter22@127.0.0.1:{free_port()}")
    assert status == 2 and "does not answer" in text and "hunter22" not in text and not finished()


@pytest.mark.exhaustive
def test_results_outlast_an_outage_and_arrive_once_without_credentials():
    port = free_port()
    uri, plain = f"tracking_uri=http://me:hunter22@127.0.0.1:{port}", f"http://127.0.0.1:{port}"
    with mlflow_server(port):
        process, _ = hold(uri, "+recipe.args.api_key=sk-12345678")
    hold_file().unlink()
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "results wait on disk" in text and finished() == 2
    with mlflow_server(port):
        # As if the server had taken everything, and its answers had been lost.
        for state in Path().glob("trainperf-runs/*/run.json"):
            state.write_text(json.dumps(json.loads(state.read_text()) | {"run_id": None, "sent": 0}))
            (state.parents[1] / ".open" / state.parent.name).touch()
        text += command("compare", uri)[1]
        client, runs = stored_runs(uri=plain)
        assert [run.info.status for run in runs] == ["FINISHED"] * 2
        assert [len(client.get_metric_history(run.info.run_id, "val/accuracy")) for run in runs] == [1, 1]
        assert [len(client.get_metric_history(run.info.run_id, "val_acc")) for run in runs] == [3, 3]
    everything = text.encode() + b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"Logging in with ***" in everything and b"hunter22" not in everything and b"sk-12345678" not in everything


def test_what_counts_as_a_credential():
    config = {"a.hf_token": "hf_abcdefg", "dbPassword": 12345678, "url": "s3://k:p%40ss0rd@host/x?sig=abcdefgh&n=1"}
    harmless = {"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "[PAD]", "mail": "a@b.c", "use_auth_token": True}
    assert (
        hide(config | harmless)
        == {"a.hf_token": "***", "dbPassword": "***", "url": "s3://***@host/x?sig=***&n=1"} | harmless
    )
    assert hide("saw hf_abcdefg and p@ss0rd", secrets_in(config)) == "saw *** and ***"


@pytest.mark.exhaustive
def test_four_sweeps_in_one_empty_folder():
    words = "data=image_folder", f"data.root={photo_folder('photos')}", "data.size=8", "batch_size=4", "cache=disk"
    started = [
        start("run", "-m", *words, f"seed={n},{n + 4}", env=os.environ | {"TRAINPERF_CACHE": "cache"}) for n in range(4)
    ]
    texts = [process.communicate(timeout=600)[0] for process in started]
    assert [process.returncode for process in started] == [0] * 4, texts
    assert states() == [("FINISHED", "ok")] * 8
    assert sqlite3.connect("mlflow.db").execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    files = Path().glob("trainperf-runs/*/events.jsonl")
    spans = sorted([json.loads(line)["time"] for line in file.read_text().splitlines()] for file in files)
    assert all(first[-1] < second[0] for first, second in pairwise(spans))


@pytest.mark.exhaustive
def test_a_disk_that_takes_no_more_leaves_earlier_results_whole():
    def limit(size):
        def apply():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        return apply

    assert command("run", *custom("mlp"))[0] == 0
    before = {path: path.read_bytes() for path in Path().glob("trainperf-runs/*/result.json")}
    for size, args in ((100, {}), (3_000_000, {"width": 100_000})):  # the first file fails; the checkpoint does
        status, text, _ = command("run", *custom("mlp", **args), preexec_fn=limit(size))
        assert status == 1 and "Cannot write" in text and "Traceback" not in text, text
    assert all(path.read_bytes() == content for path, content in before.items())
    assert states()[0] == ("FINISHED", "ok") and "RUNNING" not in dict(states())


def test_a_folder_that_cannot_be_written():
    process = start("run", cwd="/proc")
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "Cannot write" in text and "Traceback" not in text


def test_only_the_kernels_own_kill_counts_as_oom():
    assert machine.explain_exit(-signal.SIGKILL, machine.oom_kills() - 1)[0] == "oom"
    assert machine.explain_exit(-signal.SIGKILL, machine.oom_kills())[0] == "crashed"


@pytest.mark.slow
def test_a_kill_by_the_kernel_is_oom(work):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    # Below this process's own group, so that its limits still hold.
    for controller, setting in (("memory", "memory.limit_in_bytes"), ("", "memory.max")):
        if controller not in own:
            continue
        group = Path("/sys/fs/cgroup", controller, own[controller].lstrip("/"), f"trainperf-test-{os.getpid()}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            group.mkdir()
            stack.callback(group.rmdir)
            with (group / setting).open("r+") as file:
                file.write(str(200 * 2**20))
            result = work(trial("hungry", args={"group": str(group)}))
            assert result.status == "oom" and "kernel" in result.reason
            return
    pytest.skip("needs a memory cgroup of its own")


def test_a_checkpoint_cannot_run_code(work):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran").resolve(),)

    torch.save({"state_dict": {}, "optimizer_states": Payload()}, "bad.ckpt")
    result = work(trial("mlp", checkpoint=str(Path("bad.ckpt").resolve())))
    assert result.status == "unsupported" and "cannot be loaded" in result.reason and not Path("ran").exists()
