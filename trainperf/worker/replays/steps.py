"""Time optimizer steps on recorded batches. Every call starts from the same weights, and puts them back."""

import contextlib
import functools
import itertools
import resource
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainperf._utils.patch import wrap
from trainperf.core.replay import bare_step, restoring, train_on
from trainperf.core.run import Run
from trainperf.measure.clock import compilations
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import MB, held_bytes, host_bytes, tensor_bytes
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.stopwatch import LOOP, Laps, Stopwatch, seconds_by_owner
from trainperf.measure.trace import StepTrace
from trainperf.records.replays import ReplayRequest, StepTiming
from trainperf.techniques.order import record_what_ran
from trainperf.worker.replays.recording import RecordedBatch

_PHASES = {"forward": LOOP, "backward": "backward", "optimizer": "optimizer"}
_MOST_UNTIMED_STEPS = 8
# The profiler that measures the memory costs a step of this length nothing to speak of.
_SLOW_STEP_SECONDS = 0.5


@contextlib.contextmanager
def training(run: Run) -> Iterator[None]:
    """Within this, steps may update the weights."""
    sizes = {
        trains: tensor_bytes((each for each in run.model.parameters() if each.requires_grad == trains), run.device)
        for trains in (True, False)
    }
    # A step may change an averaged teacher. A large frozen backbone is not worth a copy.
    saves_frozen = sizes[False] <= 2 * sizes[True]
    with restoring(run, {}, optimizers=True, frozen_weights=saves_frozen) as before, before.watching():
        yield


def prepare_step(run: Run, recorded: RecordedBatch) -> Callable[[], torch.Tensor | None]:
    """Calling the result is the step, and nothing else. It returns the loss."""
    step, batch = bare_step(run, recorded.step), recorded.feed(run)
    return functools.partial(train_on, run, step, lambda: [recorded.feed(run)], [batch])


def time_steps(
    run: Run, batches: list[RecordedBatch], request: ReplayRequest, warmups: int, batches_in_a_step: int
) -> StepTiming:
    """The same request times the same batches, whatever the settings."""
    timing, watch = StepTiming(batches=batches_in_a_step), Stopwatch(run.device)
    # The first batch comes last, since a warm-up or a comparison has just had it.
    order = [*batches[1:], batches[0]][: request.steps]

    def timed(recorded: RecordedBatch) -> tuple[Laps, bool]:
        """Also whether it did more than train, by compiling or by a technique's own check."""
        step, compiled, run.monitor.is_step_excluded = prepare_step(run, recorded), compilations(), False
        watch.take()
        step()
        laps = watch.take()
        if compilations() != compiled:
            timing.setup_seconds += _seconds(run, laps)
        return laps, any(run.world.gather(compilations() != compiled or run.monitor.is_step_excluded))

    with training(run), _phases_timed(run, watch):
        host = host_bytes() if request.inspects else 0  # with the copy of the weights, which no real run has
        for recorded in itertools.islice(itertools.cycle(order[::-1]), warmups):
            timed(recorded)
        steps: list[tuple[int, Laps]] = []
        spare = _MOST_UNTIMED_STEPS
        if request.inspects and StepTrace.available():
            with _peak_measured(run, order[0], timing):
                laps, did_more = timed(order[0])
            is_slow = _seconds(run, laps) > _SLOW_STEP_SECONDS and not did_more
            steps += [(0, laps)] if all(run.world.gather(is_slow)) else []
        faults, held = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, [held_bytes(run.device)]
        while len(steps) < request.steps:
            laps, did_more = timed(order[index := len(steps) % len(order)])
            if did_more and spare:
                spare -= 1
            else:
                steps.append((index, laps))
            held += [held_bytes(run.device)] if request.inspects and len(held) < 5 else []
        synchronize(run.device)
        timing.page_faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / len(steps)
        timing.growth = min((after - before for before, after in itertools.pairwise(held)), default=0)
        timing.host_mb = (host_bytes() - host) / MB if request.inspects else 0

    # The median for each batch leaves stalls out. Their mean keeps what batches of other lengths cost.
    by_batch = [[seconds_by_owner([laps]) for at, laps in steps if at == index] for index in range(len(order))]
    for phase, owner in _PHASES.items():
        seconds = statistics.fmean(statistics.median(each[owner] for each in repeats) for repeats in by_batch)
        setattr(timing, phase, seconds if phase == "optimizer" else seconds * batches_in_a_step)
    return timing


def _seconds(run: Run, laps: Laps) -> float:
    synchronize(run.device)
    return sum(seconds_by_owner([laps]).values())


@contextlib.contextmanager
def _phases_timed(run: Run, watch: Stopwatch) -> Iterator[None]:
    """By wrapping, since a step may itself call `backward` and its optimizers."""

    def within(owner: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        watch.enter(owner)
        try:
            return original(*args, **kwargs)
        finally:
            watch.leave()

    with contextlib.ExitStack() as undo:
        wrap(undo, torch.autograd, "backward")(functools.partial(within, "backward"))
        for optimizer in run.optimizers:
            wrap(undo, optimizer, "step")(functools.partial(within, "optimizer"))
        yield


@contextlib.contextmanager
def _peak_measured(run: Run, recorded: RecordedBatch, timing: StepTiming) -> Iterator[None]:
    probe = MemoryProbe(run.model, run.optimizers, recorded.batch, run.device, run.adapter.wrapped_model)
    try:
        yield
    finally:
        probe.trace.stop()
    timing.peak_mb = probe.peak_bytes() / MB
    record_what_ran(run.ledger, probe.trace, run.model)
