"""From the times of a few short epochs to those of the real ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trainperf.measure.stopwatch import Laps, seconds_by_owner
from trainperf.records.whole_run import Durations, RunCounts
from trainperf.worker.survey.epochs import Epoch
from trainperf.worker.survey.overhead import CheckpointSchedule


def paces(epochs: list[Epoch], real_batches: Sequence[float]) -> dict[str, Durations]:
    """For each owner of time. `real_batches` are those of each validation loader, or infinite where that is unknown."""
    later_steps = [step for epoch in epochs for step in epoch.steps[1:]]
    step = _mean(later_steps or [epoch.steps[0] for epoch in epochs])
    epoch_total = seconds_by_owner(part for epoch in epochs for part in (epoch.steps[0], *epoch.ending))
    validation = seconds_by_owner(part for epoch in epochs for part in _validation_of(epoch))
    for index, real in enumerate(real_batches):
        measured = [epoch.batches.get(index, []) for epoch in epochs]
        left_out = sum(real - len(batches) for batches in measured) if math.isfinite(real) else 0
        for owner, seconds in _mean([batch for batches in measured for batch in batches[1:]]).items():
            validation[owner] += left_out * seconds
    found: dict[str, Durations] = defaultdict(Durations)
    for owner in {*step, *epoch_total, *validation}:
        beyond_steps = max(0, epoch_total[owner] / len(epochs) - step[owner])
        found[owner] = Durations(step=step[owner], epoch=beyond_steps, validation=validation[owner] / len(epochs))
    return found


def one_off_seconds(before_training: Laps, warmup: list[Epoch], timed: list[Epoch]) -> float:
    """What the fit took up to the end of its warm-up, beyond what that work takes later on."""
    spent = [before_training]
    expected = 0.0
    for epoch in warmup:
        spent += [*epoch.steps, *epoch.ending, *_validation_of(epoch)]
        batches = [len(epoch.batches.get(index, ())) for index in range(1 + max(epoch.batches, default=-1))]
        for pace in paces(timed, batches).values():
            expected += len(epoch.steps) * pace.step + pace.epoch + max(0, pace.validation)
    return max(0, sum(seconds_by_owner(spent).values()) - expected)


def counts_of(
    trainer: Any, steps: int, steps_per_epoch: int | None, seconds: float, saving: list[CheckpointSchedule]
) -> RunCounts:
    """For a run of `steps` that takes about `seconds`. `steps_per_epoch` is None for a stream of unknown length."""
    whole_epochs, rest = divmod(steps, steps_per_epoch) if steps_per_epoch else (0, steps)
    epochs, interval = whole_epochs + bool(rest), trainer.val_check_batch
    accumulated, every = trainer.accumulate_grad_batches, trainer.check_val_every_n_epoch
    if not trainer.enable_validation:
        validations = 0
    elif not interval or math.isinf(interval):
        validations = whole_epochs // (every or 1)
    elif every is None:
        validations = steps * accumulated // interval
    else:
        in_an_epoch = (steps_per_epoch or 0) * accumulated // interval
        validations = whole_epochs // every * in_an_epoch + (0 if epochs % every else rest * accumulated // interval)
    checkpoints = sum(plan.count(steps, epochs, validations, seconds) for plan in saving)
    return RunCounts(steps=steps, epochs=epochs, validations=int(validations), checkpoints=checkpoints, is_known=True)


def _validation_of(epoch: Epoch) -> Iterable[Laps]:
    return [*(batch for batches in epoch.batches.values() for batch in batches), *epoch.validation_end]


def _mean(lap_lists: list[Laps]) -> dict[str, float]:
    totals = seconds_by_owner(lap_lists)
    return defaultdict(float, {owner: seconds / len(lap_lists) for owner, seconds in totals.items()})
