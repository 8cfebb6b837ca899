import json
import os
import time
from pathlib import Path

import projects
import psutil
import pytest
import torch
from helpers import alive, custom, distance, fit, free_port, outbox, start, stored_runs, trial, until

from trainperf.analysis.space import SEARCHED
from trainperf.supervisor.launcher import Launcher

SLOW_WITHOUT_WORKERS = (
    "recipe=custom",
    f"recipe.target={Path(__file__).parents[1]}/planted_projects.py:slow_without_workers",
)


def nodes(*words, command=("run", "-m"), on_second=()):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = *command, "num_nodes=2", "accelerator=cpu", *words
    return [
        start(*words, *own, "--json", f"{n}.json", env=os.environ | meeting | {"NODE_RANK": str(n)})
        for n, own in enumerate([(), on_second])
    ]


@pytest.mark.slow
def test_two_nodes_make_one_run():
    started = nodes(*custom("cnn"), "strategy=ddp,fsdp", "max_epochs=2")
    texts = [node.communicate(timeout=300)[0] for node in started]
    assert [node.returncode for node in started] == [0, 0], texts
    assert [run.data.params["applied.num_nodes"] for run in stored_runs()[1]] == ["2", "2"]
    for result in json.loads(Path("0.json").read_text())["trials"]:
        assert distance(dict(torch.load(result["checkpoint"])["state_dict"]), fit(projects.cnn)[0]) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "reason"),
    [pytest.param("raise", "the user's own mistake", marks=pytest.mark.exhaustive), ("SIGKILL", "SIGKILL")],
)
def test_a_rank_that_dies_on_another_node_ends_them_all(fault, reason):
    marker = outbox() / "failing"
    started = nodes(*custom("faulty", fault=fault, rank=1, marker=marker, pause=0.3, workers=1), "max_epochs=1000")
    seen = set()

    def failing():
        seen.update(child for node in started for child in psutil.Process(node.pid).children(recursive=True))
        return marker.exists()

    until(failing)
    deadline = time.monotonic() + 30
    assert [node.wait(deadline - time.monotonic()) for node in started] == [1, 1]
    (run,) = stored_runs()[1]
    assert (
        run.info.status == "FAILED"
        and run.data.tags["reason"].startswith("Rank 1")
        and reason in run.data.tags["reason"]
    )
    assert len(seen) >= 6 and not alive(seen)


@pytest.mark.slow
def test_bench_on_two_nodes():
    started = nodes(*SLOW_WITHOUT_WORKERS, "workers=0,1", "budget=1", command=["bench"])
    texts = [node.communicate(timeout=300)[0] for node in started]
    assert [node.returncode for node in started] == [0, 0], texts
    content = json.loads(Path("0.json").read_text())
    first, second = content["rows"]
    assert 0 < first["samples_per_s"] <= 2 * 20 < second["samples_per_s"]
    assert "since they span several nodes" in content["notes"][0]
    assert [run.data.params["applied.num_nodes"] for run in stored_runs()[1]] == ["2", "2"]
    assert "follows the first node" in texts[1] and not Path("1.json").exists()


@pytest.mark.exhaustive
def test_tune_on_two_nodes():
    fixed = [f"{key}=null" for key in SEARCHED if key != "workers"]
    started = nodes(*SLOW_WITHOUT_WORKERS, *fixed, "workers=0,1", "budget=240", command=["tune"])
    texts = [node.communicate(timeout=300)[0] for node in started]
    assert [node.returncode for node in started] == [0, 0], texts
    content = json.loads(Path("0.json").read_text())
    assert content["overrides"] == ["workers=1"] and content["speedup"] > 1 and content["bottleneck"] == "input", texts
    assert "follows the first node" in texts[1] and not Path("1.json").exists()


@pytest.mark.slow
def test_nodes_with_different_workloads_do_not_begin_a_bench():
    started = nodes(*custom("mlp"), "workers=0,1", command=["bench"], on_second=["+recipe.args.width=4"])
    for node in started:
        assert "Node 1 and the first node differ in recipe.args.width." in node.communicate(timeout=120)[0]
        assert node.returncode == 2


@pytest.mark.slow
def test_nodes_with_different_recipes_do_not_train_together(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    jobs = {}
    for node, rate in enumerate([0.1, 0.2]):
        monkeypatch.setenv("NODE_RANK", str(node))
        Path(str(node)).mkdir()
        launcher = Launcher(root=Path())
        jobs[launcher] = launcher.start(trial("mlp", {"num_nodes": 2}, {"lr": rate}), Path(str(node)))
    for launcher, job in jobs.items():
        while not job.ended:
            launcher.wait(1)
        launcher.close()
        assert job.outcome().status == "unsupported" and "differ in recipe.args.lr." in job.outcome().reason
