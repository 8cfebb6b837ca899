"""Time functions side by side, each in a fresh process, with a stopwatch that is outside them."""

import itertools
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from trainperf.measure.completion import ticker_for
from trainperf.records.step_log import ask_to_drain, count_steps
from trainperf.supervisor.race import TimedProcess, race

# Runs for ever, and calls its argument with the number of samples in each step.
Contender = Callable[[Callable[[int], None]], object]


def forever(loader: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _main(contender: Contender, folder: Path, device: str) -> None:
    os.setpgid(0, 0)
    ticker, total = ticker_for(folder, torch.device(device)), 0

    def step(samples: int) -> None:
        nonlocal total
        total += samples
        ticker.tick(total)

    contender(step)


def _start(contender: Contender, stack: ExitStack, warmup: int, settle: int, device: str) -> TimedProcess:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    process = multiprocessing.get_context("fork").Process(target=_main, args=(contender, folder, device))
    process.start()
    os.setpgid(process.pid, process.pid)
    stack.callback(process.join)
    stack.callback(os.killpg, process.pid, signal.SIGKILL)
    while count_steps(folder) < warmup:
        if not process.is_alive():
            raise SystemExit("A contender failed.")
        time.sleep(0.02)
    runner = TimedProcess(folder, lambda number: os.killpg(process.pid, number), process.is_alive, settle)
    runner.queues = device == "cuda"
    if runner.queues:
        ask_to_drain(folder)
    runner.freeze()
    return runner


def side_by_side(
    contenders: dict[str, Contender],
    rounds: int = 4,
    seconds: float = 3,
    warmup: int = 4,
    settle: int = 0,
    device: str = "cpu",
) -> dict[str, list[float]]:
    """Samples a second for each contender, in each round. The caller must not have computed with torch yet."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        names = list(contenders)[:: -1 if turn % 2 else 1]
        with ExitStack() as stack:
            runners = [_start(contenders[name], stack, warmup, settle, device) for name in names]
            race(runners, seconds)
            for name, runner in zip(names, runners, strict=True):
                rates[name].append(runner.rate())
    return rates


def ratio(rates: list[float], reference: list[float]) -> str:
    from scipy import stats  # the GPU half does without

    logs = [math.log(a / b) for a, b in zip(rates, reference, strict=True)]
    mean, half = statistics.mean(logs), stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5
    return f"{math.exp(mean):.2f}x ({math.exp(mean - half):.2f} to {math.exp(mean + half):.2f})"


def report(title: str, rates: dict[str, list[float]], against: str | None = None) -> None:
    against = against or next(iter(rates))
    print(f"\n{title}")
    for name, own in rates.items():
        compared = "" if name == against else ratio(own, rates[against])
        print(f"  {name:<44} {statistics.geometric_mean(own):9,.1f} samples/s  {compared}", flush=True)
