"""Whether `bench` and `diagnose` can be believed: known answers are planted, and then asked for."""

import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import planted
from training import command

from trainperf.commands.bench import bench_candidates
from trainperf.commands.diagnose import diagnose_trial
from trainperf.config.compose import Composer
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.session import Session

# Starting torch and MLflow takes a command about this long. Here they start once, so each try is charged for it.
START_SECONDS = 7


def trial(function, *overrides):
    words = ["recipe=custom", f"recipe.target={planted.__file__}:{function}", *overrides]
    return Composer(None, None).sweep(words, False)[0].trial


@contextlib.contextmanager
def session():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Session(Options()) as opened:
        yield opened


@contextlib.contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def bench(opened, first, second, budget):
    candidates = [Candidate(one.with_options(budget=budget), name) for one, name in ((first, "a"), (second, "b"))]
    return bench_candidates(opened, candidates, time.monotonic()).rows[1]


def describe(row):
    interval = f"{row.speedup_low:.3f} to {row.speedup_high:.3f}" if row.speedup_low else "no interval"
    return f"{row.speedup:.3f} ({interval}), {row.runs} rounds, {row.verdict}"


def itself():
    print("\nA configuration against itself, budget=45")
    same, verdicts = trial("slowed", "threads=1"), collections.Counter()
    with session() as opened:
        for name, neighbour in (("alone", contextlib.nullcontext), ("beside a busy process", busy_process)):
            with neighbour():
                for _ in range(20):
                    verdicts[(row := bench(opened, same, same, 45 - START_SECONDS)).verdict] += 1
                    print(f"  {name}: {describe(row)}", flush=True)
    print(f"  {dict(verdicts)}")


def slowdown():
    print("\nSteps that take 10% longer (true speedup 0.909), budget=45")
    found = covered = 0
    with session() as opened:
        for _ in range(tries := 10):
            start = time.monotonic()
            row = bench(
                opened,
                trial("slowed", "threads=1"),
                trial("slowed", "threads=1", "+recipe.args.by=0.1"),
                45 - START_SECONDS,
            )
            found += row.verdict == "slower"
            covered += row.speedup_low <= 1 / 1.1 <= row.speedup_high
            print(f"  {describe(row)}, {time.monotonic() - start + START_SECONDS:.0f} s", flush=True)
    print(f"  found {found} of {tries}; the interval held the true value in {covered}")


def queues():
    """The device is the tests' simulated one, here with a host that can be late."""
    print("\nA simulated device that takes 20 ms a step (50 steps/s), and 22 ms (0.909), budget=25")
    sys.path.append(str(tests := Path(__file__).parents[1] / "tests"))
    with session() as opened:
        for depth in (1, 5, 40):
            args = {"file": str(opened.launcher.scratch / f"device-{depth}"), "depth": depth, "ideal": False}
            recipes = [
                Recipe(name="custom", target=f"{tests}/simulated.py:queued", args=args | {"seconds": seconds})
                for seconds in (0.02, 0.022)
            ]
            candidates = [Candidate(Trial(recipe=recipe, options=Options(budget=25)), "") for recipe in recipes]
            first, second = bench_candidates(opened, candidates, time.monotonic()).rows
            rates = (
                f"{first.samples_per_s / 8:.2f} steps/s, and {second.samples_per_s / first.samples_per_s:.4f} of that"
            )
            print(f"  a queue of {depth}: {rates} in {first.runs} rounds", flush=True)


def diagnoses():
    print("\nPlanted faults: the bottleneck, whether the cause was named, and the top finding against `bench`")
    with session() as opened:
        for name, (overrides, bottleneck, words) in planted.CASES.items():
            start = time.monotonic()
            found = diagnose_trial(opened, trial(name, *overrides), start - START_SECONDS)
            seconds = time.monotonic() - start + START_SECONDS
            named = bottleneck in (None, found.bottleneck) and (
                not words or any(words in f.message for f in found.findings)
            )
            text = f"  {name:<16} {found.bottleneck:<14} {'named' if named else 'MISSED'} in {seconds:.0f} s; "
            if top := next((finding for finding in found.findings if finding.overrides), None):
                row = bench(opened, trial(name, *overrides), trial(name, *overrides, *top.overrides), 15)
                text += f"{' '.join(top.overrides)}: predicted {top.gain:.2f}, measured {row.speedup:.2f}; "
            print(
                text + f"findings: {[(f.overrides or f.module, round(f.gain, 2)) for f in found.findings]}", flush=True
            )
            if os.environ.get("VERBOSE"):
                print("   ", {name: round(ms, 2) for name, ms in found.phases.items()}, found.not_helping)


def many_runs():
    """Copies of one real trial's result go through the code that stores trials."""
    with session() as opened:
        real = opened.run(first := trial("tiny_step", "max_steps=20"), "real")
        events = Path(real.folder, "events.jsonl").read_bytes()
        for i in range(999):
            one = first.with_options(seed=i // 50).with_settings(workers=i % 50)
            trial_folder = opened.open(one, str(i))
            (trial_folder.path / "events.jsonl").write_bytes(events)
            speed = real.metrics["speed/samples_per_s"] * random.uniform(0.9, 1.1)
            opened.close_trial(trial_folder, one, replace(real, metrics=real.metrics | {"speed/samples_per_s": speed}))
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "trainperf", "compare"], check=True, capture_output=True)
        print(f"\n`trainperf compare` on 1,000 stored runs: {time.monotonic() - start:.1f} s")


def exhaustive():
    """Eight combinations, searched by `tune` and all measured by `bench`."""
    space = "channels_last=false,true", "allocator=default,pooled", "threads=2,1"
    fixed = "precision=fp32", "compile=none", "fused_optimizer=false", "workers=0", "micro_batch_size=null"
    project = "recipe=custom", f"recipe.target={Path(__file__).with_name('planted.py')}:heavy_model"
    found = command("tune", *project, *space, *fixed, "budget=60")
    rows = command("bench", *project, *space, "budget=80")["rows"]
    (pick,) = (row for row in rows if sorted(row["overrides"]) == sorted(found["overrides"]))
    best = max(rows, key=lambda row: row["speedup"])
    print(f"\n`tune` took {found['seconds']:.0f} s of 60 and reported {found['speedup']:.2f}x")
    for title, row in (("its pick", pick), ("the best of all", best)):
        print(
            f"  {title}: {row['label']}, {row['speedup']:.2f}x ({row['speedup_low']:.2f} to {row['speedup_high']:.2f})"
        )
