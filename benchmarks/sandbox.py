"""What the sandbox costs: reading many small files, and starting."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainperf.sandbox.create import LAUNCH, create_sandbox, environment_for
from trainperf.sandbox.layers import new_layer
from trainperf.supervisor.scratch import scratch_folder

MECHANISMS = ("overlay", "landlock")
FOLDERS, FILES_IN_EACH, TURNS, ROUNDS = 100, 1000, 50, 6
# One shuffled pass. It reads a share of the files for each line of its input, and prints the seconds that took.
READER = f"""
import random, sys, time
paths = [f"data/{{folder}}/{{file}}.bin" for folder in range({FOLDERS}) for file in range({FILES_IN_EACH})]
random.shuffle(paths)  # in one order, each reader would warm the processor's caches for the next
for turn, _ in enumerate(sys.stdin):
    start = time.perf_counter()
    for path in paths[turn::{TURNS}]:
        with open(path, "rb") as file:
            file.read()
    print(time.perf_counter() - start, flush=True)
"""
FORK = """
import pathlib, time
from trainperf.sandbox import layers, process, state
folder, start = pathlib.Path(state.Sandbox.current().folder), time.perf_counter()
process.enter_trial(folder, layers.new_layer(folder))
print(time.perf_counter() - start)
"""


def _write_files():
    for folder in (Path("data", str(number)) for number in range(FOLDERS)):
        folder.mkdir(parents=True)
        for file in range(FILES_IN_EACH):
            (folder / f"{file}.bin").write_bytes(os.urandom(2000))
    os.sync()


def _start(mechanism, script, scratch):
    launch, environment = [], None
    if mechanism:
        sandbox = create_sandbox(mechanism, scratch, scratch).with_layer(new_layer(scratch))
        launch, environment = LAUNCH, environment_for(sandbox.with_layer(new_layer(scratch)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen([*launch, sys.executable, "-c", script], env=environment, **pipes)


def _read(scratch):
    readers = {mechanism: _start(mechanism, READER, scratch) for mechanism in (None, *MECHANISMS)}
    seconds = dict.fromkeys(readers, 0.0)
    for turn in range(TURNS):
        for mechanism in random.Random(turn).sample(list(readers), len(readers)):
            print(file=readers[mechanism].stdin)
            seconds[mechanism] += float(readers[mechanism].stdout.readline())
    for reader in readers.values():
        reader.communicate()
    return seconds


def _seconds_to_start(mechanism, scratch):
    began = time.perf_counter()
    with _start(mechanism, "print(flush=True)", scratch) as process:
        process.stdout.readline()
        return time.perf_counter() - began


def costs():
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project), scratch_folder() as scratch:
        _write_files()
        reads = [_read(scratch) for _ in range(ROUNDS)]
        starts = [{m: _seconds_to_start(m, scratch) for m in (None, *MECHANISMS)} for _ in range(ROUNDS)]
        print(f"\nOutside the sandbox: {statistics.median(read[None] for read in reads):.2f} s to read the files")
        for mechanism in MECHANISMS:
            ratios = sorted(read[mechanism] / read[None] for read in reads)
            later = statistics.median(start[mechanism] - start[None] for start in starts)
            fork = statistics.median(float(_start(mechanism, FORK, scratch).communicate()[0]) for _ in range(ROUNDS))
            print(
                f"  {mechanism:<9} reading takes {statistics.median(ratios):.3f}x ({ratios[0]:.3f} to {ratios[-1]:.3f}); "
                f"a command starts {later:.2f} s later, and a forked trial {fork:.3f} s"
            )
