"""From the times of a few short epochs to those of the real ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trainperf.measure.stopwatch import LOOP, Laps, seconds_by_owner
from trainperf.records.whole_run import Durations, RunCounts, WholeRun

# Of a validation: these start its workers and touch fresh pages, so the rest is not predicted from them.
COLD_BATCHES = 2


@dataclass
class Epoch:
    steps: list[Laps] = field(default_factory=list)  # the first includes starting the epoch
    ending: list[Laps] = field(default_factory=list)
    # For each validation loader, its batches. The first includes starting the loader.
    batches: dict[int, list[Laps]] = field(default_factory=dict)
    validation_end: list[Laps] = field(default_factory=list)
    last_batches: int = 0  # the steps that were said to end it
    was_cut: bool = False
    continues: bool = False  # it is a further stretch of the epoch before, so its first step is like any other
    start_seconds: float = 0.0  # what an epoch's start adds to a step, if no timed epoch has shown one


class Overhead:
    """What a framework does besides steps. This is for a loop whose every epoch is taken to be like those seen."""

    def counts(self, steps: int, steps_per_epoch: int | None, seconds: float, validates: bool) -> RunCounts:
        """For a run of `steps` that takes about `seconds`. `steps_per_epoch` is None where it is unknown."""
        epochs = math.ceil(steps / steps_per_epoch) if steps_per_epoch else 1
        return RunCounts(steps=steps, epochs=epochs, validations=epochs * validates, checkpoints=0, is_known=True)

    def describe(self, run: WholeRun, paces: Mapping[str, Durations], timed_steps: int) -> None:
        """Add the time of owners other than the loop, and details for the advice."""

    def time_checkpoint(self) -> tuple[float, float]:
        """The seconds and the MB of one. Each rank must call this."""
        return 0, 0


def paces(epochs: list[Epoch], real_batches: Mapping[int, float]) -> dict[str, Durations]:
    """For each owner of time. `real_batches` are those of each validation loader, or infinite where that is unknown."""
    later_steps = [step for epoch in epochs for step in epoch.steps[not epoch.continues :]]
    step = _mean(later_steps or [epoch.steps[0] for epoch in epochs])
    started = [epoch.steps[0] for epoch in epochs if not epoch.continues]
    first_step = _mean(started) if started else step
    ending = seconds_by_owner(part for epoch in epochs for part in epoch.ending)
    ending[LOOP] += sum(epoch.start_seconds for epoch in epochs)
    validation = seconds_by_owner(part for epoch in epochs for part in _validation_of(epoch))
    for index, real in real_batches.items():
        measured = [epoch.batches[index] for epoch in epochs if index in epoch.batches]
        left_out = sum(real - len(batches) for batches in measured) if math.isfinite(real) else 0
        steady = [batch for batches in measured for batch in batches[COLD_BATCHES:]]
        for owner, seconds in _mean(steady or [batches[-1] for batches in measured]).items():
            validation[owner] += left_out * seconds
    found: dict[str, Durations] = defaultdict(Durations)
    for owner in {LOOP, *step, *first_step, *ending, *validation}:
        beyond_steps = max(0, first_step[owner] + ending[owner] / len(epochs) - step[owner])
        found[owner] = Durations(step=step[owner], epoch=beyond_steps, validation=validation[owner] / len(epochs))
    return found


def one_off_seconds(warmup: list[Epoch], timed: list[Epoch]) -> float:
    """What the warm-up took beyond what that work takes later on. It may be negative."""
    spent, expected = [], 0.0
    for epoch in warmup:
        spent += [*epoch.steps, *epoch.ending, *_validation_of(epoch)]
        batches = {index: len(epoch.batches.get(index, ())) for each in timed for index in each.batches}
        for pace in paces(timed, batches).values():
            expected += len(epoch.steps) * pace.step + pace.epoch
            expected += max(0, pace.validation) if epoch.batches else 0
    return sum(seconds_by_owner(spent).values()) - expected


def _validation_of(epoch: Epoch) -> Iterable[Laps]:
    return [*(batch for batches in epoch.batches.values() for batch in batches), *epoch.validation_end]


def _mean(lap_lists: list[Laps]) -> dict[str, float]:
    totals = seconds_by_owner(lap_lists)
    return defaultdict(float, {owner: seconds / len(lap_lists) for owner, seconds in totals.items()})
