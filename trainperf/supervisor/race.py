"""Time processes against each other by letting each run for a short turn while the others are frozen (SIGSTOP).

A shared machine's speed drifts from second to second. With short turns every process meets the same drift, so it
cancels. The whole process group is frozen, so that loader workers cannot prefetch during another process's turn.
"""

import bisect
import itertools
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainperf._utils import pauses
from trainperf.records import step_log
from trainperf.records.step_log import LONG_TURN_SECONDS, count_steps, read_steps

_TURN_SECONDS = 0.1
_MIN_STEPS = 3
# Steps that have taken this long have averaged the noise out, however few they are.
_LONG_SECONDS = 4
STEPS_SIDE_BY_SIDE = 10  # for each process of `race_step_by_step`, if there is time


class TimedStep(NamedTuple):
    seconds: float
    samples: float


def rate_of(steps: list[TimedStep]) -> float:
    return sum(step.samples for step in steps) / sum(step.seconds for step in steps)


@dataclass(eq=False)
class TimedProcess:
    """A warmed-up, frozen process group that logs the end of each step in `folder`.

    Disk reads, network requests and sleeps go on while a process is frozen, which would make it look faster. The
    process measures how much it waits on them, and chooses `turn` or `settle` to make up for it.
    """

    folder: Path
    signal: Callable[[int], None]
    is_alive: Callable[[], bool]
    settle: int = 0  # if it waits a lot: the steps at the start of each turn that are not timed
    stride: int = 1  # its loader workers deliver in bursts of this many steps
    turn: float = 0.0  # if it waits a little: seconds of a turn so long that the gain is negligible
    queues: bool = False  # it queues work on a GPU, which must finish within its turn
    turns: list[tuple[float, float]] = field(default_factory=list)  # the start and end of each
    steps_done: int = 0  # in its turns
    _turn_start: float | None = None

    @property
    def seconds(self) -> float:
        """How long it has run in its turns, the current one included."""
        current = pauses.clock() - self._turn_start if self._turn_start else 0
        return current + sum(end - start for start, end in self.turns)

    def forget_turns(self) -> None:
        self.turns, self.steps_done = [], 0

    def take_turn(self, min_seconds: float) -> float:
        """Returns how long the turn took."""
        before = count_steps(self.folder)
        min_steps = self.settle + 1 + self.stride if self.settle else 0
        start = self._turn_start = pauses.clock()
        step_log.end_drain(self.folder)
        self.signal(signal.SIGCONT)
        time.sleep(min_seconds)
        while count_steps(self.folder) - before < min_steps and self.is_alive():
            time.sleep(0.01)
        if self.queues:
            step_log.ask_to_drain(self.folder)
        self.freeze()
        self._turn_start, end = None, pauses.clock()
        self.turns.append((start, end))
        self.steps_done += count_steps(self.folder) - before
        return end - start

    def freeze(self) -> None:
        while self.queues and not step_log.is_drained(self.folder) and self.is_alive():
            time.sleep(0.002)
        self.signal(signal.SIGSTOP)

    def steps(self) -> list[TimedStep]:
        """The process logs no samples for a step that must not be timed, such as an epoch's first."""
        ends = [(tick.when, tick.samples) for tick in read_steps(self.folder)]
        steps = self._steps_within_turns(ends) if self.settle else self._steps_across_turns(ends)
        return [step for step in steps if step.samples]

    def _steps_within_turns(self, ends: list[tuple[float, float]]) -> list[TimedStep]:
        """Each turn's steps after the first `settle`, in whole bursts."""
        steps = []
        for start, end in self.turns:
            timed = _differences([(when, samples) for when, samples in ends if start < when <= end][self.settle :])
            steps += timed[: len(timed) - len(timed) % self.stride]
        return steps

    def _steps_across_turns(self, ends: list[tuple[float, float]]) -> list[TimedStep]:
        """All steps, on a clock that runs only during the turns."""
        starts = [start for start, _ in self.turns]
        seconds_before = [0.0, *itertools.accumulate(end - start for start, end in self.turns)]

        def running_time(when: float) -> float:
            turn = bisect.bisect(starts, when) - 1
            return seconds_before[turn] + min(when, self.turns[turn][1]) - starts[turn]

        return _differences([(running_time(when), samples) for when, samples in ends if when > starts[0]])

    def faults_per_step(self) -> float:
        counts = [tick.faults for tick in read_steps(self.folder) if tick.when > self.turns[0][0]]
        return (counts[-1] - counts[0]) / (len(counts) - 1)

    def rate(self) -> float:
        return rate_of(self.steps())


def _differences(ends: list[tuple[float, float]]) -> list[TimedStep]:
    return [TimedStep(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(ends)]


def race(processes: list[TimedProcess], seconds: float) -> None:
    """Run each for about `seconds`, and for a few steps at least, in ABBA order. Ends early if one of them dies.

    What an earlier race of theirs has measured is forgotten.
    """
    for process in processes:
        process.forget_turns()
    min_turn = max([_TURN_SECONDS, *(LONG_TURN_SECONDS if process.settle else process.turn for process in processes)])
    if len(processes) == 1:  # one turn will do, and ranks on other nodes could not be frozen anyway
        min_turn = max(min_turn, seconds)
    # A turn that must hold whole steps can be far longer. The others match it, so that all reach `seconds` together.
    last_turn = min_turn

    def has_run_enough(process: TimedProcess) -> bool:
        least = _MIN_STEPS if process.seconds > _LONG_SECONDS else _MIN_STEPS + 1
        return process.seconds >= seconds and process.steps_done >= least and bool(process.steps())

    for passes in itertools.count(1):
        for process in processes if passes % 2 else reversed(processes):
            if not process.is_alive():
                return
            if process.settle:
                last_turn = process.take_turn(min_turn)
            else:
                process.take_turn(last_turn)
        # If one turn each fills the round, the order is balanced by the next round, which reverses it.
        is_balanced = passes % 2 == 0 or last_turn >= seconds
        if is_balanced and all(map(has_run_enough, processes)):
            return


def race_step_by_step(processes: list[TimedProcess], seconds: float, deadline: float) -> None:
    """For slow steps, whose batches may differ much in cost. The turn goes to whichever is behind.

    So all are timed on the same batches, and a fast one leaves its time to a slow one.
    Each gets `seconds` and a few steps, even after `deadline`.
    """
    for process in processes:
        process.forget_turns()

    def has_run_enough(process: TimedProcess) -> bool:
        least = STEPS_SIDE_BY_SIDE if pauses.clock() < deadline else _MIN_STEPS
        return process.seconds >= seconds and process.steps_done >= least and bool(process.steps())

    while all(process.is_alive() for process in processes):
        if not (unfinished := [each for each in processes if not has_run_enough(each)]):
            return
        behind = min(unfinished, key=lambda each: each.steps_done)
        behind.take_turn(max(_TURN_SECONDS, behind.turn))
