"""The task that predicts the time of the user's whole run. It also finds all that a pilot does."""

import math

from trainperf._utils.files import write_json
from trainperf._utils.schedule import checks_in
from trainperf.errors import Unsupported
from trainperf.measure.flops import synchronize
from trainperf.measure.stopwatch import LOOP
from trainperf.records import metrics
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.records.whole_run import LONG_RUN_SECONDS, WholeRun
from trainperf.worker.context import Suspendable, Worker
from trainperf.worker.replays.server import ReplayServer
from trainperf.worker.survey import prediction
from trainperf.worker.survey.epochs import ShortEpochs
from trainperf.worker.tasks.timing import pilot_result

_SECONDS = 4.0


def survey(worker: Worker, saves: bool = True, then_replays: bool = False) -> Suspendable[None]:
    """Without `saves`, no checkpoint is timed: the settings hardly change what one costs."""
    trial, steps_only = worker.trial, worker.trial.steps_only
    worker.prepare_timing(validates=not steps_only)
    monitor, overhead, whole_run, batches = worker.monitor, prediction.Overhead(), None, 0
    replays = ReplayServer(monitor, worker.folder, writes=worker.local_rank == 0) if then_replays else None

    def start() -> None:
        nonlocal overhead
        overhead = worker.time_overhead(short.watch)

    def count_batch(_: object) -> None:
        nonlocal batches
        batches += 1

    def finish() -> None:
        """Between two steps, while the settings are in force."""
        nonlocal whole_run
        synchronize(monitor.run.device)
        whole_run = _predict(worker, short, overhead, batches / monitor.steps)
        for pace in (whole_run.loop, whole_run.logging, *(hook.pace for hook in whole_run.hooks)) if steps_only else ():
            pace.epoch = pace.validation = 0
        monitor.train_end()
        if saves and whole_run.counts.checkpoints:
            whole_run.checkpoint_s, whole_run.checkpoint_mb = overhead.time_checkpoint()
        _report(worker, whole_run)
        if replays:
            replays.serve()

    short = ShortEpochs(worker, trial.seconds or _SECONDS, not steps_only, finish)
    worker.on.train_start.append(start)
    worker.on.batch_start.append(count_batch)
    yield from worker.train()
    if not whole_run:
        raise Unsupported(f"The training ended for good after {monitor.steps} steps, too soon to be timed.")


def _report(worker: Worker, whole_run: WholeRun) -> None:
    result = pilot_result(worker)
    kept = dict(result.metrics)
    worker.add_quality(result)
    # Short validations tell which metric there is, and at most what learning nothing scores.
    result.metrics, result.curve = kept, result.curve[:1]
    if worker.local_rank == 0:
        write_json(worker.folder / WHOLE_RUN_FILE, whole_run.to_json())
    worker.report(result)


def _predict(worker: Worker, short: ShortEpochs, overhead: prediction.Overhead, accumulation: float) -> WholeRun:
    monitor, paces = worker.monitor, prediction.paces(short.timed, short.validations.real_batches)
    whole_epochs = [epoch for epoch in (*short.warmup, *short.timed) if not (epoch.was_cut or epoch.continues)]
    steps_per_epoch = worker.steps_per_epoch or (len(whole_epochs[-1].steps) if whole_epochs else None)
    step_seconds, planned = sum(pace.step for pace in paces.values()), worker.planned_steps(steps_per_epoch)
    steps = planned or math.ceil(LONG_RUN_SECONDS / step_seconds)
    counts = overhead.counts(steps, steps_per_epoch, steps * step_seconds, any(each.batches for each in short.timed))
    counts.is_known = planned is not None
    (containers_before, bytes_before), (containers, held) = short.held
    timed_steps = sum(len(epoch.steps) for epoch in short.timed)
    real_batches = short.validations.real_batches.values()
    # The first check also builds kernels and maps memory. The later ones take about two steps.
    first_check = monitor.run.guard.check_seconds
    later_check = min(first_check, max(first_check / 2, 2 * paces[LOOP].step))
    whole_run = WholeRun(
        counts=counts,
        start_s=worker.start_s,
        setup_s=max(0, short.seconds_before_training + prediction.one_off_seconds(short.warmup, short.timed)),
        exit_s=worker.exit_s,
        guard_s=later_check * (checks_in(round(steps * accumulation)) - 1),
        loop=paces[LOOP],
        data_wait=monitor.clock.steady.speed().get(metrics.DATA_WAIT),
        fork_s=short.starts.fork_seconds,
        steps_per_epoch=steps_per_epoch,
        validation_batches=int(sum(filter(math.isfinite, real_batches))),
        is_validation_whole=all(map(math.isfinite, real_batches)),
        kept_containers=[
            name for name, size in containers.items() if size >= containers_before.get(name, 0) + timed_steps
        ],
        kept_bytes=(held - bytes_before) / timed_steps,
    )
    overhead.describe(whole_run, paces, timed_steps - len(short.timed))
    return whole_run
