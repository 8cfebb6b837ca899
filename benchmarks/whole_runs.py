"""Unedited scripts, timed from the start of their process to its end by a plain wall clock."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
from photos import photos
from training import command

HERE = Path(__file__).parent
BUDGET = 180
RIVALS = os.environ.get("TRAINPERF_RIVALS", "expert pytorch-autotune loadtune").split()
ALONE, OURS = "the script", "trainperf"
# The first four are the input-bound and padded ones.
NAMES = ("table", "arrays", "jpegs", "text", "resnet", "gpt")
ROUNDS = int(os.environ.get("TRAINPERF_ROUNDS", 2))


def script(name, *arguments):
    usual = {"jpegs": ["--data", photos()], "resnet": ["--data", photos()]}
    return [str(word) for word in (HERE / "projects" / f"{name}.py", *usual.get(name, ()), *arguments)]


def wall_seconds(words):
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        done = subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return time.monotonic() - start


def tuned(words, folder, budget=BUDGET):
    """What `tune` found, and the words that run the script with it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "out.json").exists():
        command("tune", f"budget={budget}", folder=folder, program=[sys.executable, *words])
    found = json.loads((folder / "out.json").read_text())
    return found, ["-m", "trainperf", "exec", folder / "tuned.yaml", "--", sys.executable, *words]


def choices(rival, words, file):
    if not file.exists():
        environment = os.environ | {"PYTHONPATH": str(peers.installed())}
        with tempfile.TemporaryDirectory() as folder, open(file.with_suffix(".log"), "w") as log:
            choosing = [sys.executable, HERE / "choosing.py", rival, str(BUDGET), file, *words]
            subprocess.run(choosing, cwd=folder, env=environment, stdout=log, stderr=log, check=True)
    return json.loads(file.read_text())


def one_script(name, folder):
    """Each contender's gain over the script alone. `folder` keeps the choices and the times, so a run can go on."""
    words = script(name)
    found, ours = tuned(words, folder)
    ways = {ALONE: [words], OURS: [ours]}
    for rival in RIVALS:
        sets = choices(rival, words, folder / f"{rival}.json")
        ways[rival] = [
            [HERE / "flags.py", json.dumps(flags), *words] if any(flags.values()) else words for flags in sets
        ]
    file = folder / "seconds.json"
    seconds = json.loads(file.read_text()) if file.exists() else {}
    distinct = {str(way): way for listed in ways.values() for way in listed}
    for number in range(ROUNDS):
        for key in list(distinct)[:: -1 if number % 2 else 1]:
            if len(seconds.setdefault(key, [])) <= number:
                seconds[key].append(wall_seconds(distinct[key]))
                file.write_text(json.dumps(seconds))
    # The fastest run of each: the first may fill the compiler's cache, and the machine's noise only ever adds.
    best = {contender: min(min(seconds[str(way)]) for way in listed) for contender, listed in ways.items()}
    gains = {contender: best[ALONE] / best[contender] for contender in (OURS, *RIVALS)}
    print(f"  {name}: {best[ALONE]:.1f} s alone; " + ", ".join(f"{who} {gain:.2f}x" for who, gain in gains.items()))
    print(f"    {describe(found)}", flush=True)
    return gains


def describe(found):
    answer = f", a first answer after {found['first_answer_s']:.0f} s" if found["first_answer_s"] else ""
    return (
        f"`tune` reported {found['run_speedup'] or 0:.2f}x for the whole run and {found['speedup'] or 0:.2f}x for the "
        f"training in {found['seconds']:.0f} s{answer}; quality {found['quality']}; {' '.join(found['overrides'])}"
    )


def headline():
    """TRAINPERF_CHOICES names a folder that keeps what is done. TRAINPERF_SCRIPTS and TRAINPERF_RIVALS list some."""
    print(f"\nWhole runs over the script alone, each tuner with {BUDGET} s")
    names = os.environ.get("TRAINPERF_SCRIPTS", " ".join(NAMES)).split()
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(os.environ.get("TRAINPERF_CHOICES", scratch)).resolve()
        gains = [one_script(name, kept / name) for name in names]
    for title, part in ((f"the first {len(gains[:4])}", gains[:4]), (f"all {len(gains)}", gains)):
        means = (f"{who} {statistics.geometric_mean([one[who] for one in part]):.2f}x" for who in (OURS, *RIVALS))
        print(f"  geometric mean of {title}: {', '.join(means)}")


def _tune_and_time(words, budget, times):
    alone = []
    for _ in range(times):
        with tempfile.TemporaryDirectory() as folder:
            found, ours = tuned(words, Path(folder), budget)
            alone.append(wall_seconds(words))
            seconds = wall_seconds(ours)
            print(f"  {alone[-1]:.1f} s alone, {seconds:.1f} s tuned: {alone[-1] / seconds:.2f}x")
            print(f"    {describe(found)}", flush=True)


def repeats():
    print("\nFive runs of `tune` on one script")
    _tune_and_time(script("arrays"), BUDGET, times=5)


def resnet():
    print("\nResNet-18 at 128 px, budget=600")
    _tune_and_time(script("resnet", "--size", 128), 600, times=1)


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
            found = command("diagnose", program=[sys.executable, *words])
            real, shares = wall_seconds(words), found["run_shares"]
            parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share >= 0.05)
            error = found["run_seconds"] / real - 1
            print(f"  {title}: {found['run_seconds']:.1f} s against {real:.1f} s ({error:+.0%}); {parts}", flush=True)
