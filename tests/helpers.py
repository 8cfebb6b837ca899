"""What the tests share."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import trainperf
from trainperf._utils.files import cache_dir
from trainperf.records.trial import Options, Recipe, Trial

PROJECTS = Path(__file__).with_name("projects.py")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(build, settings=None, **arguments):
    """Train with trainperf's Trainer under `settings`, or with Lightning's own if there are none."""
    lightning.seed_everything(0)
    module, *data = build()
    arguments = QUIET | {"max_epochs": 2} | arguments
    if not settings or settings.get("accelerator") is None:
        arguments.setdefault("accelerator", "cpu")
    if settings is None:
        trainer = lightning.Trainer(**arguments)
    else:
        trainer = trainperf.Trainer(trainperf.Settings(**settings), **arguments)
    trainer.fit(module, *data)
    return module, trainer


def distance(first, second):
    """The largest difference between two modules' or state dicts' weights and buffers."""
    first, second = (side if isinstance(side, dict) else side.state_dict() for side in (first, second))
    assert list(first) == list(second)
    return max(float((first[key].cpu().double() - second[key].cpu().double()).abs().max()) for key in first)


def trial(function, settings=None, args=None, recipe=None, task="train", check=False, **options):
    """The equivalence check costs several more fits, so a test asks for it."""
    target = function if ":" in function else f"{PROJECTS}:{function}"
    made = Recipe(name="custom", target=target, args=args or {}, **recipe or {})
    chosen = trainperf.Settings(**{"accelerator": "cpu"} | (settings or {}))
    return Trial(recipe=made, settings=chosen, options=Options(check=check, **options), task=task)


def outbox():
    """A fresh folder in which a trial can leave a mark: the sandbox lets it write trainperf's own cache."""
    return Path(tempfile.mkdtemp(dir=cache_dir("outbox")))


def exhaustive(*cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def weights(result):
    assert result.status == "ok", f"{result.reason}\n{result.traceback}"
    return dict(torch.load(result.checkpoint, weights_only=True)["state_dict"])


def photo(seed, width=60, height=45):
    """Smooth colour with some edges, like a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    pixels[height // 3 : height // 2, width // 4 : width // 2] //= 2
    return Image.fromarray(pixels)


def photo_folder(root, train=23, val=11, **size):
    """Each image has a class of its own, so that a label says which image it is."""
    for split, count in (("train", train), ("val", val)):
        for i in range(count):
            (folder := Path(root, split, f"{i:03}")).mkdir(parents=True)
            photo(i + 1000 * (split == "val"), **size).save(folder / "a.jpg", quality=92)
    return str(root)


STARTED = []


def start(*words, **options):
    command = [sys.executable, "-m", "trainperf", *map(str, words)]
    STARTED.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options))
    return STARTED[-1]


def command(*words, **options):
    """Run the real command: its exit status, what it printed, and its JSON."""
    out = Path(options.get("cwd", "."), "out.json").resolve()
    out.unlink(missing_ok=True)
    process = start(*words, "--json", out, **options)
    text = process.communicate(timeout=900)[0]
    return process.returncode, text, json.loads(out.read_text()) if out.exists() else None


def custom(function, **args):
    return [
        "recipe=custom",
        f"recipe.target={PROJECTS}:{function}",
        *(f"+recipe.args.{k}={v}" for k, v in args.items()),
    ]


@contextlib.contextmanager
def searching(session, asked, choices=None):
    """A search whose baseline has been timed, briefly."""
    from trainperf.commands.tune.search import Search

    search = Search(session, asked, choices or {})
    search.trials.survey_seconds, search.trials.round_seconds = 0.05, 0.02
    with contextlib.closing(search):
        search.trials.time_baseline(search.measure_baseline())
        yield search


def examined(session, asked):
    """A brief diagnosis that tries no settings."""
    from trainperf._utils import pauses
    from trainperf.commands import diagnose

    with mock.patch.multiple(diagnose, suggest_settings=lambda *_: [], _SURVEY_SECONDS=0.1):
        return diagnose.diagnose_trial(session, asked.with_options(budget=asked.options.budget or 300), pauses.clock())


def stored_runs(folder=".", experiment="trainperf", uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path(folder).resolve()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id], order_by=["start_time ASC"])
    return client, list(runs)


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def files_and_examples(page):
    """The Python and YAML blocks of a page. One that starts with a file's name, in a comment, is that file."""
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    files = {match[1]: block for block in blocks if (match := re.match(r"# (\S+\.(?:py|yaml))\n", block))}
    return files, [block for block in blocks if block not in files.values()]


def browser(playwright):
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium")
    # Nothing but loopback can be reached, so a page that needs the internet fails here.
    closed = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    return playwright.chromium.launch(executable_path=path, args=[closed, "--disable-quic"])
