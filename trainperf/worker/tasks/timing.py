"""The tasks behind `trainperf bench`: a short pilot for memory, and endless runs that are timed from outside."""

import math
from collections.abc import Callable

from trainperf._utils import pauses
from trainperf.errors import Unsupported
from trainperf.records import metrics
from trainperf.records.trial import Result
from trainperf.worker.context import Suspendable, Worker
from trainperf.worker.step_reporter import StepReporter

_PILOT_STEPS = 4
_LEAST_EPOCH = 2  # steps, for its first to be told from the others


def pilot(worker: Worker, amend: Callable[[Result], object] = id) -> Suspendable[None]:
    worker.prepare_timing(_PILOT_STEPS)
    monitor = worker.monitor

    def end_after_last_step() -> None:
        # The project's hooks for the end of training may run a test, or load a checkpoint that a pilot never wrote.
        if monitor.steps == _PILOT_STEPS:
            monitor.train_end()
            worker.stop()

    monitor.on_step.append(end_after_last_step)
    yield from worker.train()
    amend(result := pilot_result(worker))
    worker.report(result)


def pilot_result(worker: Worker) -> Result:
    """What a few steps can tell: not the speed."""
    monitor = worker.monitor
    if monitor.samples == worker.samples_before:
        raise Unsupported("There is nothing to time: no whole batch, or no telling how many samples one holds.")
    result = worker.result("ok")
    kept = (metrics.MEMORY, metrics.WARMUP_S, metrics.CACHE_FILL_S)
    result.metrics = {key: value for key, value in result.metrics.items() if key.startswith(kept)}
    result.metrics[metrics.SAMPLES_PER_STEP] = (monitor.samples - worker.samples_before) / max(1, monitor.steps)
    lengths = {metrics.STEPS_PER_EPOCH: worker.steps_per_epoch, metrics.PLANNED_STEPS: worker.planned_steps()}
    result.metrics |= {name: steps for name, steps in lengths.items() if steps}
    return result


def timed(worker: Worker, epoch_starts: bool = True) -> Suspendable[None]:
    """Without `epoch_starts`, an epoch's first step counts no samples, and is left out. A survey times those."""
    worker.prepare_timing()
    monitor, steps = worker.monitor, None
    monitor.probes = False
    loader_started, seen, steps_in_epoch = -math.inf, 0, 0

    def start_loader() -> None:
        nonlocal loader_started
        loader_started = pauses.clock()

    def start_epoch() -> None:
        nonlocal steps_in_epoch
        steps_in_epoch = 0

    def start_batch(_: object) -> None:
        nonlocal steps, seen
        if steps:
            return
        run, seen = monitor.run, monitor.samples
        # DALI's threads work on one batch together; torch's workers each make their own.
        workers = (run.ledger.applied.workers or 0) if run.ledger.applied.loader == "torch" else 0
        steps = StepReporter(worker, run.device, run.loaders.train.prefetched_batches, workers)
        steps.first_batch_seconds = pauses.clock() - loader_started

    def end_step() -> None:
        nonlocal seen, steps_in_epoch
        has_later_steps = (worker.steps_per_epoch or math.inf) >= _LEAST_EPOCH and not monitor.run.adapter.is_last_batch
        is_left_out = not epoch_starts and not steps_in_epoch and has_later_steps
        assert steps
        steps.done(0 if is_left_out or worker.was_interrupted else monitor.samples - seen)
        seen, steps_in_epoch = monitor.samples, steps_in_epoch + 1

    worker.recorder.detach()
    if worker.rank == 0:
        worker.on.loader_start.append(start_loader)
        worker.on.epoch_start.append(start_epoch)
        worker.on.batch_start.append(start_batch)
        monitor.on_step.append(end_step)
    yield from worker.train()
    raise Unsupported(f"The training ended for good after {monitor.steps} steps, too soon to be timed.")
