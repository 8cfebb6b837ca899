"""Trials of a user's own command. Each start of a script takes seconds, so each test checks much."""

import shutil
import signal
import socket
import sys
from pathlib import Path

import helpers
import psutil
import pytest
from helpers import alive, distance, until, weights

from trainperf.bootstrap import startup
from trainperf.errors import ConfigError
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.step_log import count_steps


@pytest.mark.slow
def test_a_sweep_trains_as_the_script_does_starts_it_once_for_each_seed_and_harms_nothing(project):
    line = "everything.py --seed 42 --noise 0.5"
    project.run_for_real(f"{line} --epochs 2")
    expected, other_seed = (project.real_weights(f"{line} --seed {seed}") for seed in (42, 43))
    before = project.files()

    result = project.run(line)
    assert distance(weights(result), expected) == 0  # with its callbacks, clipping, accumulation and resume path
    assert (result.metric, result.goal, result.applied["batch_size"]) == ("val_SMAPE", "min", 16)
    assert result.metrics["check/gradient_error"] == 0
    assert "about to train" in Path(result.folder, "log.txt").read_text()
    assert sorted(path.name for path in Path(result.folder).glob("logs/net/*/pictures/*")) == ["2.txt", "3.txt"]
    assert [path.name for path in Path(result.folder).rglob("*.ckpt") if path.name != "resume.ckpt"] == ["last.ckpt"]

    # The checkpoint is at step 6, so these steps come after it. They outlast the script's own four epochs.
    longer = project.run(line, task="quality", max_steps=8)
    assert longer.metrics["train/samples"] == 8 * 16 and longer.seed_digest == result.seed_digest
    pilot = project.run(line, task="pilot")
    assert (pilot.metrics["train/planned_steps"], pilot.metrics["train/samples_per_step"]) == (6, 16)
    timed = [project.time_for_a_while(line, ticks=20) for _ in range(2)]
    project.launcher.kill(timed[1])
    shutil.rmtree(timed[1].folder)
    ticks = count_steps(timed[0].folder)
    until(lambda: count_steps(timed[0].folder) > ticks + 10, 30)
    project.launcher.kill(timed[0])
    assert project.run(line, task="inference_pilot").metrics["val_SMAPE"] > 0
    assert project.run(line, task="survey").status == "ok"
    assert [len(project.events(name)) for name in ("start", "prepare_data", "setup")] == [1, 1, 2]  # fit, validate

    # Its data module divides the batch by the ranks itself.
    ranks = project.run(line, {"devices": 2}, task="pilot")
    assert (ranks.applied["batch_size"], ranks.metrics["train/samples_per_step"]) == (16, 16), ranks.reason

    shifted = project.run(line, seed=1)
    assert distance(weights(shifted), other_seed) == 0 and shifted.seed_digest != result.seed_digest
    assert project.run(line, task="pilot").status == "ok"

    starts = project.events("start")
    assert [start["torch_was_loaded"] for start in starts] == [False, False]
    # The first fit of each trial. Those of the equivalence check share the open file.
    trained = list({event["pid"]: event for event in reversed(project.events("train"))}.values())[::-1]
    assert {(event["read"], event["max_epochs"], event["epoch"]) for event in trained} >= {("A project", 4, 2)}
    assert {event["read"] for event in trained} == {"A project"} and trained[0]["threads"] == 3
    parked = [psutil.Process(start["pid"]) for start in starts]
    project.launcher.close()
    assert not alive(parked) and not project.events("after_fit") and not project.events("atexit")
    assert project.files() == before


@pytest.mark.slow
def test_a_script_that_asks_for_gpus_and_does_not_seed(project):
    line = "everything.py --accelerator gpu --devices 64"
    refused = project.run(line, task="pilot")
    assert refused.status == "unsupported" and "accelerator=cpu" in refused.reason
    one = project.run(line, {"accelerator": "cpu", "devices": 1}, task="pilot")
    assert has_note(one.notes, NoteKind.OVERRIDE) and one.applied["accelerator"] == "cpu", one.reason
    assert len(project.events("start")) == 1


@pytest.mark.slow
def test_the_scripts_own_ranks_are_forked_and_draw_numbers_of_their_own(project):
    first, second = (project.run("ranks.py", max_epochs=1) for _ in range(2))
    assert (first.applied["devices"], first.applied["batch_size"], first.metrics["train/samples"]) == (2, 8, 16)
    assert distance(weights(first), weights(second)) == 0 and len(project.events("start")) == 1
    drawn = {event["rank"]: event["drawn"] for event in project.events("train")}
    assert all(left != right for left, right in zip(drawn[0], drawn[1], strict=True))
    one = project.run("ranks.py", {"devices": 1}, task="pilot")
    four = project.run("ranks.py", {"devices": 4}, task="pilot")
    assert one.metrics["train/samples_per_step"] == four.metrics["train/samples_per_step"] == 8


@pytest.mark.exhaustive
def test_each_rank_runs_a_script_that_asks_for_its_rank_before_fit(project):
    assert project.run("ranks.py --asks-for-rank", task="quality").metrics["train/samples"] == 16
    assert {event["rank"] for event in project.events("start")} == {None, "0", "1"}


@pytest.mark.exhaustive
def test_a_script_that_cannot_be_forked_runs_afresh_in_a_shell(project):
    line = "everything.py --seed 1 --epochs 2 --tuner"
    expected, before = project.real_weights(line), project.files()
    afterwards = helpers.outbox() / "afterwards"
    words = ["sh", "-c", f"{sys.executable} {line} --thread; touch {afterwards}"]
    result = project.run(words)
    assert distance(weights(result), expected) == 0 and len(project.events("start")) == 1
    assert "runs a thread" in Path(result.folder, "log.txt").read_text()
    words[-1] = words[-1].replace("--tuner", "")
    ranks = project.run(words, {"devices": 2})
    assert ranks.metrics["train/samples"] == 96, ranks.reason
    assert {event["rank"] for event in project.events("train")} == {0, 1}
    processes = [psutil.Process(start["pid"]) for start in project.events("start") if psutil.pid_exists(start["pid"])]
    until(lambda: not alive(processes), 10)
    assert not project.events("after_fit") and not afterwards.exists() and project.files() == before


@pytest.mark.slow
def test_tracking_services_open_no_run(project, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        before = project.files()
        results = [project.run("services.py", max_epochs=2) for _ in range(2)]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [result.status for result in results] == ["ok", "ok"], results[0].traceback
    assert project.files() == before and len(project.events("start")) == 1


@pytest.mark.parametrize(
    ("words", "reason", "output"),
    [
        ([sys.executable, "-c", "print('all done')"], "without training", "all done"),
        ([sys.executable, "-c", "import no_such_thing"], "failed before it began to train", "No module named"),
        ([sys.executable, "missing.py"], "failed before it began to train", "can't open file"),
        (["no-such-program"], "was not found", ""),
        (["./everything.py"], "Try -- python ./everything.py", ""),
        (["echo", "hello"], "echo is not Python", "hello"),
        (["sh", "-c", "echo waiting; sleep 600"], "no Python that trainperf could reach within", "waiting"),
    ],
)
def test_a_command_that_does_not_reach_fit_says_why(words, reason, output, project, monkeypatch):
    if words[0] == "sh":
        monkeypatch.setattr(startup, "HOOK_SECONDS", 0.5)
    result = project.run(words)
    assert result.status == "crashed" and reason in result.reason and output in result.reason
    assert output in (result.traceback or "")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("python -I train.py", "-I"),
        ("python3.12 -uE train.py", "-E"),
        ("python -W ignore -S -m train", "-S"),
        ("/usr/bin/srun python train.py", "devices=N"),
    ],
)
def test_what_would_lose_the_hook_is_refused(line, advice, project):
    with pytest.raises(ConfigError, match=advice):
        project.start(line.split())


def test_nothing_outlives_a_supervisor_that_is_killed_before_fit():
    up, afterwards = helpers.outbox() / "up", helpers.outbox() / "afterwards"
    script = f"import subprocess, pathlib; child = subprocess.Popen(['sleep', '600']); pathlib.Path('{up}').touch(); child.wait()"
    supervisor = helpers.start("run", "--", "sh", "-c", f'{sys.executable} -c "{script}"; touch {afterwards}')
    until(up.exists)
    processes = psutil.Process(supervisor.pid).children(recursive=True)
    supervisor.send_signal(signal.SIGKILL)
    until(lambda: not alive(processes), 20)
    assert not afterwards.exists()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("before_fit", "starts"), [("torch.cuda.is_available()", 1), ("module.cuda()", 2)])
def test_only_a_script_that_has_used_cuda_starts_again(before_fit, starts, project):
    script = (
        f"import lightning, torch; from ranks import Net, record; record('start'); module = Net(); {before_fit}; "
        "lightning.Trainer(accelerator='gpu', devices=1, max_epochs=2).fit(module, torch.utils.data.DataLoader(torch.ones(8, 2), 2))"
    )
    results = [project.run([sys.executable, "-c", script]) for _ in range(2)]
    assert [result.applied["accelerator"] for result in results] == ["cuda", "cuda"]
    assert "check/gradient_error" in results[0].metrics and len(project.events("start")) == starts
