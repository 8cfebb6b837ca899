"""The same questions, put to train-doctor and TraceML."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import planted
from training import command

from trainperf._utils.files import cache_dir
from trainperf._utils.fingerprint import digest

PACKAGES = ["pytorch-autotune==2.0.0", "loadtune==0.3.0", "train-doctor==0.2.0", "traceml-ai==0.5.0", "msgspec"]
SCRIPT = str(Path(__file__).with_name("script.py"))


def installed():
    """Beside this environment, and not in it."""
    folder = cache_dir("benchmarks") / f"peers-{digest(PACKAGES)}"
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *PACKAGES], check=True
        )
    return folder


def peer(program, *words):
    folder = installed()
    environment = os.environ | {"PYTHONPATH": f"{folder}:{Path(SCRIPT).parent}", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, folder / "bin" / program, *words],
            cwd=scratch,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
    return done.stdout + done.stderr


def intervals():
    print("\nSteps that take 10% longer (true speedup 0.909), in the same wall time")
    sides = [f"{sys.executable} {SCRIPT} loop slowed 100000 {by}" for by in (0, 0.1)]
    start = time.monotonic()
    text = peer(
        "train-doctor",
        "compare",
        "--baseline",
        sides[0],
        "--candidate",
        sides[1],
        "--seconds",
        "0",
        "--steps",
        "50",
        "--quiet",
    )
    seconds = time.monotonic() - start
    print(f"  train-doctor, {seconds:.0f} s:", *(line.strip() for line in text.splitlines() if "interval" in line))
    start = time.monotonic()
    target = f"recipe.target={planted.__file__}:slowed"
    row = command("bench", "recipe=custom", target, "+recipe.args.by=0,0.1", f"budget={seconds - 3:.0f}")["rows"][1]
    found = json.dumps({key: row[key] for key in ("speedup", "speedup_low", "speedup_high", "verdict")})
    print(f"  trainperf, {time.monotonic() - start:.0f} s: {found}")


def diagnoses():
    print("\nWhat the peers say of the planted faults")
    for name, (overrides, *_) in planted.CASES.items():
        ranks, steps = str(1 + ("devices=2" in overrides)), "1000" if name == "tiny_step" else "100"
        loopback = "--master-addr", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"
        text = peer(
            "traceml",
            "run",
            SCRIPT,
            *loopback,
            "--nproc-per-node",
            ranks,
            "--mode",
            "summary",
            "--args",
            "lightning",
            name,
            steps,
        )
        print(
            f"  {name}\n    TraceML:",
            *[line.strip(" |│") for line in text.splitlines() if re.search("Verdict|Why:", line)] or [text[-300:]],
        )
        kind = "lightning" if ranks == "2" else "loop"
        text = peer("train-doctor", "profile", "--", sys.executable, SCRIPT, kind, name, "100000")
        print("    train-doctor:", *re.findall(r"\d\. \[(\w+)\]", text) or [text[-300:]], flush=True)
