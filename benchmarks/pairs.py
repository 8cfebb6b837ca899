"""Tune any command, and hold what `tune` promised against a wall clock.

    python benchmarks/pairs.py --keep results -- python train.py

Each tuned run begins with empty caches. The figure is the median of alternating pairs, since the machine's pace drifts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = int(os.environ.get("TRAINPERF_PAIRS", 3))
TRAINPERF = [sys.executable, "-m", "trainperf"]


def run(words, cwd=None):
    """The seconds from its start to its end. Without `cwd`, it runs in an empty folder."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = {name: f"{scratch}/{name}" for name in ("TRAINPERF_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
        for folder in caches.values():
            os.mkdir(folder)
        start = time.monotonic()
        done = subprocess.run(
            list(map(str, words)), cwd=cwd or scratch, env=os.environ | caches, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return time.monotonic() - start


def tuned(command, folder, budget, cwd=None, keys=()):
    """What `tune` found. `folder` keeps that, so a benchmark that was stopped can go on."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (file := folder / "tuning.json").exists():
        files = ["--json", file, "--output", folder / "tuned.yaml"]
        run([*TRAINPERF, "tune", f"budget={budget}", *keys, *files, "--", *command], cwd or folder)
    return json.loads(file.read_text())


def under(settings, command):
    return [*TRAINPERF, "exec", *settings, "--", *command]


def gains(command, ways, folder, cwd=None, pairs=PAIRS):
    """For each named way to run the command, its median gain over the command alone; and that one's median seconds."""
    file, ways = folder / "seconds.json", {"alone": command} | ways
    seconds = json.loads(file.read_text()) if file.exists() else {}
    for number in range(pairs):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            if len(seconds.setdefault(name, [])) <= number:
                seconds[name].append(run(ways[name], cwd))
                file.write_text(json.dumps(seconds))
    ratios = {name: [a / b for a, b in zip(seconds["alone"], seconds[name], strict=False)] for name in ways}
    return {name: statistics.median(ratios[name]) for name in ways}, statistics.median(seconds["alone"])


def describe(found):
    return (
        f"`tune` promised {found['run_speedup'] or 0:.2f}x after {found['seconds']:.0f} s"
        f"{'' if found['finished'] else ', unfinished'}; quality {found['quality']}; {' '.join(found['overrides'])}"
    )


def tune_and_time(title, command, folder, budget=180, cwd=None, keys=(), by_hand=()):
    """Prints the figures, and returns the gain."""
    found = tuned(command, folder, budget, cwd, keys)
    ways = {"tuned": under([folder / "tuned.yaml"], command)} | {each: under(each.split(), command) for each in by_hand}
    measured, alone = gains(command, ways, folder, cwd)
    print(f"  {title}: {alone:.0f} s alone; " + ", ".join(f"{name} {measured[name]:.2f}x" for name in ways))
    print(f"    {describe(found)}", flush=True)
    return measured["tuned"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, required=True, help="a folder for the settings and the times")
    parser.add_argument("--budget", type=int, default=180)
    parser.add_argument("--key", action="append", default=[], help="a further key for `tune`, such as max_steps=500")
    parser.add_argument("--by-hand", action="append", default=[], help="other settings to time, in one word")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    tune_and_time(args.keep.name, args.command, args.keep.resolve(), args.budget, Path.cwd(), args.key, args.by_hand)
