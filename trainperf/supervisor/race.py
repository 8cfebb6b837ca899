"""Time processes against each other by freezing and thawing them in turn.

A shared machine's speed drifts from second to second. In short turns every side meets the same drift, and it cancels.
A whole process group is frozen, so loader workers cannot work ahead during another side's turn.
"""

import bisect
import itertools
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainperf._utils import pauses
from trainperf.records import step_log
from trainperf.records.step_log import LONG_TURN_SECONDS, count_ticks, read_ticks

_TURN_SECONDS = 0.1
_MIN_STEPS = 3


@dataclass(eq=False)
class Runner:
    """A warmed-up, frozen process group that ticks in `folder`.

    Disks, networks and sleeps go on while a process is frozen. A runner that waits on them a little asks for a
    `turn` so long that it gains next to nothing. For one that waits more, `settle` is the number of steps at the start
    of each turn that may have gained, and are not timed. One that `queues` work on a GPU finishes it within its turn.
    """

    folder: Path
    signal: Callable[[int], None]
    is_alive: Callable[[], bool]
    settle: int = 0
    stride: int = 1  # loader workers deliver in bursts of this many steps
    turn: float = 0.0
    queues: bool = False
    turns: list[tuple[float, float]] = field(default_factory=list)
    ticks_in_turns: int = 0
    _thawed_at: float | None = None

    @property
    def seconds(self) -> float:
        """In all its turns, the one under way included."""
        under_way = pauses.clock() - self._thawed_at if self._thawed_at else 0
        return under_way + sum(end - start for start, end in self.turns)

    def take_turn(self, least: float) -> float:
        before = count_ticks(self.folder)
        wanted = self.settle + 1 + self.stride if self.settle else 0
        start = self._thawed_at = pauses.clock()
        step_log.let_queue(self.folder)
        self.signal(signal.SIGCONT)
        time.sleep(least)
        while count_ticks(self.folder) - before < wanted and self.is_alive():
            time.sleep(0.01)
        if self.queues:
            step_log.ask_to_drain(self.folder)
        self.freeze()
        self._thawed_at = None
        self.turns.append((start, pauses.clock()))
        self.ticks_in_turns += count_ticks(self.folder) - before
        return self.turns[-1][1] - start

    def freeze(self) -> None:
        while self.queues and not step_log.is_drained(self.folder) and self.is_alive():
            time.sleep(0.002)
        self.signal(signal.SIGSTOP)

    def steps(self) -> list[tuple[float, float]]:
        """The seconds and samples of each timed step. One that counts no samples is not to be timed."""
        return [(seconds, samples) for seconds, samples in self._all_steps() if samples]

    def _all_steps(self) -> list[tuple[float, float]]:
        ticked = [(tick.when, tick.samples) for tick in read_ticks(self.folder)]
        if self.settle:
            steps = []
            for start, end in self.turns:
                timed = _differences([tick for tick in ticked if start < tick[0] <= end][self.settle :])
                steps += timed[: len(timed) - len(timed) % self.stride]
            return steps
        starts = [start for start, _ in self.turns]
        earlier = [0.0, *itertools.accumulate(end - start for start, end in self.turns)]

        def thawed(when: float) -> float:
            turn = bisect.bisect(starts, when) - 1
            return earlier[turn] + min(when, self.turns[turn][1]) - starts[turn]

        return _differences([(thawed(when), samples) for when, samples in ticked if when > starts[0]])

    def faults_per_step(self) -> float:
        counts = [tick.faults for tick in read_ticks(self.folder) if tick.when > self.turns[0][0]]
        return (counts[-1] - counts[0]) / (len(counts) - 1)

    def rate(self) -> float:
        steps = self.steps()
        return sum(samples for _, samples in steps) / sum(seconds for seconds, _ in steps)


def _differences(ticked: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(ticked)]


def race(runners: list[Runner], seconds: float) -> None:
    """Give each about `seconds`, and a few steps at least, in ABBA order. It ends early if one of them dies."""
    least = max([_TURN_SECONDS, *(LONG_TURN_SECONDS if runner.settle else runner.turn for runner in runners)])
    if len(runners) == 1:  # it has nobody to make way for, and its ranks on other nodes cannot be frozen
        least = max(least, seconds)
    # A turn that must hold whole steps can be far longer. The other runners match it, or it would be taken many times.
    longest = least
    for passes in itertools.count(1):
        for runner in runners if passes % 2 else reversed(runners):
            if not runner.is_alive():
                return
            if runner.settle:
                longest = runner.take_turn(least)
            else:
                runner.take_turn(longest)
        # Where one turn each fills the round, the way back is left to the next round, which reverses the order.
        is_balanced = passes % 2 == 0 or longest >= seconds
        if is_balanced and all(r.seconds >= seconds and r.ticks_in_turns > _MIN_STEPS and r.steps() for r in runners):
            return
