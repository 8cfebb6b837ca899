"""Unedited scripts, timed from the start of their process to its end by a plain wall clock."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pairs
import peers
from photos import photos
from training import command

HERE = Path(__file__).parent
BUDGET, RIVALS_BUDGET = 90, 180
RIVALS = os.environ.get("TRAINPERF_RIVALS", "expert pytorch-autotune loadtune").split()
NAMES = ("table", "arrays", "jpegs", "text", "resnet", "gpt")
# Two of these keep both cores busy for two to four seconds, and then rest for as long.
BURSTS = """
import random, time
rng = random.Random(0)
while True:
    end = time.monotonic() + rng.uniform(2, 4)
    while time.monotonic() < end:
        pass
    time.sleep(rng.uniform(2, 4))
"""


def script(name, *arguments):
    usual = ["--data", photos()] if "jpegs" in name or name == "resnet" else []
    return [str(word) for word in (sys.executable, HERE / "projects" / f"{name}.py", *usual, *arguments)]


def chosen(names):
    """TRAINPERF_SCRIPTS lists some of them."""
    return [name for name in names if name in os.environ.get("TRAINPERF_SCRIPTS", " ".join(names)).split()]


@contextlib.contextmanager
def results():
    """TRAINPERF_CHOICES names a folder that keeps what is done, so that a benchmark can go on."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(os.environ.get("TRAINPERF_CHOICES", scratch)).resolve()


def choices(rival, words, file):
    if not file.exists():
        environment = os.environ | {"PYTHONPATH": str(peers.installed())}
        with tempfile.TemporaryDirectory() as folder, open(file.with_suffix(".log"), "w") as log:
            choosing = [sys.executable, HERE / "choosing.py", rival, str(RIVALS_BUDGET), file, *words[1:]]
            subprocess.run(choosing, cwd=folder, env=environment, stdout=log, stderr=log, check=True)
    return json.loads(file.read_text())


def against_rivals(name, folder):
    """Each contender's gain over the script alone. A rival with several sets of choices counts its best."""
    words = script(name)
    found = pairs.tuned(words, folder, BUDGET)
    flags = {
        rival: [json.dumps(each) for each in choices(rival, words, folder / f"{rival}.json") if any(each.values())]
        for rival in RIVALS
    }
    ways = {each: [sys.executable, HERE / "flags.py", each, *words[1:]] for sets in flags.values() for each in sets}
    measured, alone = pairs.gains(words, {"tuned": pairs.under([folder / "tuned.yaml"], words)} | ways, folder)
    gains = {"trainperf": measured["tuned"]}
    gains |= {rival: max(map(measured.get, flags[rival]), default=1) for rival in RIVALS}
    print(f"  {name}: {alone:.0f} s alone; " + ", ".join(f"{who} {gain:.2f}x" for who, gain in gains.items()))
    print(f"    {pairs.describe(found)}", flush=True)
    return gains


def headline():
    """TRAINPERF_RIVALS lists some of the rivals."""
    print(f"\nWhole runs over the script alone. `tune` has {BUDGET} s, and each rival {RIVALS_BUDGET} s")
    with results() as kept:
        gains = [against_rivals(name, kept / name) for name in chosen(NAMES)]
    means = (f"{who} {statistics.geometric_mean([one[who] for one in gains]):.2f}x" for who in gains[0])
    print(f"  geometric mean: {', '.join(means)}")


def wasted_work():
    print("\nExact settings alone, on models that work on padding, unlabelled tokens or frozen layers")
    with results() as kept:
        for name in chosen(("mixed_lengths", "masked_lm", "probe", "gpt")):
            pairs.tune_and_time(name, script(name), kept / name, keys=["precision=null"])


def busy():
    print("\nFive tunes of the table script beside a program that is busy in bursts, and one without; all timed alone")
    words = script("table")
    with results() as kept:
        folders = {f"busy-{number}": kept / f"busy-{number}" for number in range(1, 6)}
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", BURSTS])).kill)
            found = {name: pairs.tuned(words, folder, 180) for name, folder in folders.items()}
        found["quiet"] = pairs.tuned(words, kept / "busy-quiet", 180)
        settings = {name: " ".join(sorted(each["overrides"])) for name, each in found.items()}
        ways = {each: pairs.under(each.split(), words) for each in settings.values()}
        measured, _ = pairs.gains(words, ways, kept / "busy-quiet")
    for name, each in found.items():
        print(f"  {name}: {measured[settings[name]]:.2f}x; {pairs.describe(each)}")


def resnet():
    print("\nResNet-18 at 128 px")
    with results() as kept:
        pairs.tune_and_time("resnet", script("resnet", "--size", 128), kept / "resnet-128", BUDGET)


def predictions():
    print("\nThe wall time that `diagnose` predicts, and that of a real run")
    with tempfile.TemporaryDirectory() as scratch:
        for name, parts in (("swapped", ("val", "train")), ("small", ("val", "val"))):
            Path(scratch, name).mkdir()
            for split, part in zip(("train", "val"), parts, strict=True):
                Path(scratch, name, split).symlink_to(photos() / part)
        projects = {
            "a table": script("table", "--epochs", 6),
            "padded text": script("text", "--samples", 1200),
            "mostly validation": script("jpegs", "--data", f"{scratch}/swapped", "--epochs", 4),
            "short epochs": script("jpegs", "--data", f"{scratch}/small", "--epochs", 20, "--workers", 2),
        }
        for title, words in projects.items():
            found = command("diagnose", program=words)
            real, shares = pairs.run(words), found["run_shares"]
            parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share >= 0.05)
            error = found["run_seconds"] / real - 1
            print(f"  {title}: {found['run_seconds']:.1f} s against {real:.1f} s ({error:+.0%}); {parts}", flush=True)
