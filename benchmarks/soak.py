"""Long sweeps: killed again and again, and watched for growth."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import planted
import psutil

from trainperf.tracking.store import connect, mlflow_environment


def sweep(folder, trials, *more):
    words = [
        "run",
        "-m",
        "recipe=custom",
        f"recipe.target={planted.__file__}:tiny_step",
        f"seed=range({trials})",
        *more,
    ]
    command = [sys.executable, "-m", "trainperf", *words, "resume=true", "--json", "out.json"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def working_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == folder]


def kills():
    """A third of the kills fall while the command starts. The rest fall up to 2.5 s after it has begun a trial."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on that it ignores it
    rng, shared = random.Random(0), set(os.listdir("/dev/shm"))
    arguments = 20, "max_epochs=4", "+recipe.trainer.limit_train_batches=100", "workers=1"
    with tempfile.TemporaryDirectory() as folder:
        landed = 0
        for _ in range(25):
            before = set(Path(folder).glob("trainperf-runs/*/events.jsonl"))
            process = sweep(folder, *arguments)
            if rng.random() < 1 / 3:
                time.sleep(rng.uniform(0.2, 8))
            else:
                while process.poll() is None and set(Path(folder).glob("trainperf-runs/*/events.jsonl")) == before:
                    time.sleep(0.05)
                time.sleep(rng.uniform(0, 2.5))
            landed += process.poll() is None
            process.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            text = process.communicate()[0]
            assert "Traceback" not in text, text
        process = sweep(folder, *arguments)
        text = process.communicate()[0]
        assert process.returncode == 0, text
        with mlflow_environment():
            client = connect(f"sqlite:///{folder}/mlflow.db")
            runs = client.search_runs([client.get_experiment_by_name("trainperf").experiment_id])
        seeds = sorted(int(run.data.params["seed"]) for run in runs if run.info.status == "FINISHED")
        states, strays = Counter(run.info.status for run in runs), working_in(folder)
        left = set(os.listdir("/dev/shm")) - shared
        print(
            f"\n{landed} kills of a 20-trial sweep: runs {dict(states)}, stray processes {len(strays)}, shared memory {len(left)}"
        )
        assert landed == 25 and seeds == list(range(20)) and "RUNNING" not in states and not strays and not left


def growth():
    with tempfile.TemporaryDirectory() as folder:
        process, marks = sweep(folder, 200, "max_steps=4", "save=none"), []
        for line in process.stdout:
            if line.startswith("["):
                marks.append((time.monotonic(), psutil.Process(process.pid).memory_info().rss / 2**20))
        assert process.wait() == 0 and len(json.loads(Path(folder, "out.json").read_text())["trials"]) == 200
    print("\nThe supervisor over a sweep of 200 trials")
    for end in (20, 200):
        seconds = statistics.median(b[0] - a[0] for a, b in pairwise(marks[end - 19 : end]))
        print(f"  around trial {end}: {seconds:.2f} s a trial, {marks[end - 1][1]:.0f} MB")
