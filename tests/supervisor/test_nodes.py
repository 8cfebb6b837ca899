import json
import os
import time
from pathlib import Path

import projects
import psutil
import pytest
import torch
from helpers import alive, custom, distance, fit, free_port, start, stored_runs, until


def nodes(*words):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = "run", "-m", "num_nodes=2", "accelerator=cpu", *words
    return [start(*words, "--json", f"{n}.json", env=os.environ | meeting | {"NODE_RANK": str(n)}) for n in (0, 1)]


@pytest.mark.slow
def test_two_nodes_make_one_run():
    started = nodes(*custom("cnn"), "strategy=ddp,fsdp", "max_epochs=2")
    texts = [node.communicate(timeout=300)[0] for node in started]
    assert [node.returncode for node in started] == [0, 0], texts
    assert [run.data.params["applied.num_nodes"] for run in stored_runs()[1]] == ["2", "2"]
    for trial in json.loads(Path("0.json").read_text())["trials"]:
        assert distance(dict(torch.load(trial["checkpoint"])["state_dict"]), fit(projects.cnn)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("raise", "the user's own mistake"), ("SIGKILL", "SIGKILL")])
def test_a_rank_that_dies_on_another_node_ends_them_all(fault, reason):
    started = nodes(*custom("faulty", fault=fault, rank=1, marker="failing", pause=0.3, workers=1), "max_epochs=1000")
    seen = set()

    def failing():
        seen.update(child for node in started for child in psutil.Process(node.pid).children(recursive=True))
        return Path("failing").exists()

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
