"""The equivalence check: by itself for `tune`, or after a training."""

import gc
import itertools
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from trainperf._utils import pauses
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.records import metrics
from trainperf.records.equivalence import NOT_CHECKED, Equivalence
from trainperf.records.trial import Result
from trainperf.worker.equivalence.short_fits import FitObserver, disable_saving_and_end_hooks
from trainperf.worker.equivalence.verdict import check_equivalence
from trainperf.worker.recorder import rounded

if TYPE_CHECKING:
    from trainperf.worker.lightning.worker import LightningWorker

# By then the monitor has measured the memory.
_STEPS = 3


def check(worker: "LightningWorker") -> None:
    """A few real steps first show what the settings come to here, and what a step costs."""
    workload, times = worker.build(), [pauses.clock()]
    trainer = workload.trainer
    worker.attach_for_training(workload, []).extends_past_checkpoint = True
    monitor = trainer.trainperf.monitor

    def stop() -> None:
        times.append(pauses.clock())
        if monitor.steps >= _STEPS:
            raise Done

    monitor.on_step.append(stop)
    with ExitStack() as undo, suppress(Done):
        disable_saving_and_end_hooks(undo, trainer)
        trainer.callbacks.insert(0, FitObserver())
        worker.fit(workload)
    result = worker.result("ok")
    result.metrics = {}  # so few steps measure nothing
    seconds = min((end - start for start, end in itertools.pairwise(times)), default=0)
    monitor.metrics[metrics.STEP_MS] = 1000 * seconds
    add_check(result, worker)
    worker.report(result)


def add_check(result: Result, worker: "LightningWorker") -> float:
    """Add the check's outcome to the result of the worker's fit. Returns the FLOPs for one sample, or 0."""
    reason = "its process ran out of time or memory" + (", or one of its ranks failed" if worker.ranks > 1 else "")
    result.equivalence = Equivalence(verdict=NOT_CHECKED, reason=reason)
    earlier_notes, result.notes = result.notes, [*result.notes, *result.equivalence.notes()]
    worker.report(result)  # whatever becomes of the check, the result stands
    worker.log.write(phase="checking")
    worker.trainer.lightning_module.zero_grad()
    for optimizer in worker.trainer.optimizers:
        optimizer.state.clear()
    gc.collect()
    equivalence, flops = check_equivalence(worker)
    result.equivalence = equivalence
    result.notes = [*earlier_notes, *equivalence.notes()]
    errors = {metrics.GRADIENT_ERROR: equivalence.gradient_error, metrics.WEIGHT_ERROR: equivalence.weight_error}
    result.metrics |= rounded(errors)
    return flops
