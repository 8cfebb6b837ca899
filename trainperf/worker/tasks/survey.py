"""The task that predicts the time of the user's whole run. It also finds all that a pilot does."""

import math
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import pauses
from trainperf._utils.files import write_json
from trainperf._utils.schedule import checks_in
from trainperf.errors import Unsupported
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.flops import synchronize
from trainperf.measure.stopwatch import LOOP
from trainperf.records import metrics
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.records.whole_run import LONG_RUN_SECONDS, Durations, HookCost, WholeRun
from trainperf.worker.context import Worker
from trainperf.worker.quality import add_quality
from trainperf.worker.replays.repeat import repeat_first_batches
from trainperf.worker.replays.server import ReplayServer
from trainperf.worker.survey import overhead, prediction
from trainperf.worker.survey.epochs import Epoch, ShortEpochs
from trainperf.worker.tasks.timing import pilot_result

_SECONDS = 4.0


def survey(worker: Worker, saves: bool = True, then_replays: bool = False) -> None:
    """Without `saves`, no checkpoint is timed: the settings hardly change what one costs."""
    began = pauses.clock()
    workload = worker.build()
    start_s = worker.parked.seconds_to_fit if worker.parked else pauses.clock() - began
    trainer = worker.attach_for_timing(workload, validates=True)
    monitor, short = trainer.trainperf.monitor, ShortEpochs(trainer, worker.trial.seconds or _SECONDS)
    hooks: dict[str, HookCost] = {}
    saving: list[overhead.CheckpointSchedule] = []
    samples_before, whole_run = 0, None
    replays = ReplayServer(monitor, worker.folder, writes=worker.local_rank == 0) if then_replays else None
    if worker.trial.repeats_samples:
        repeat_first_batches(monitor)

    def start(*_: Any) -> None:  # only now are the module's own callbacks there
        nonlocal samples_before
        samples_before = monitor.samples
        hooks.update(overhead.time_hooks(trainer, short.watch))
        saving.extend(overhead.savings(trainer))

    def finish() -> None:
        """Within the fit, while the settings are in force."""
        nonlocal whole_run
        synchronize(trainer.strategy.root_device)
        whole_run = _predict(worker, short, hooks, loggers, saving, start_s)
        monitor.train_end()
        if saves and whole_run.counts.checkpoints:
            weights_only = all(plan.weights_only for plan in saving)
            whole_run.checkpoint_s, whole_run.checkpoint_mb = overhead.time_checkpoint(
                trainer, worker.folder, weights_only
            )
        _report(worker, whole_run, samples_before)
        if replays:
            replays.serve()

    with ExitStack() as undo, suppress(Done):
        loggers = overhead.Loggers(undo, trainer, short.watch, worker.folder)
        trainer.callbacks.insert(0, LambdaCallback(on_train_start=start))
        short.install(undo, finish)
        worker.fit(workload)
    if not whole_run:
        raise Unsupported("The training data ran out for good after a few steps, so it cannot be timed.")


def _report(worker: Worker, whole_run: WholeRun, samples_before: int) -> None:
    result = pilot_result(worker, samples_before)
    kept = dict(result.metrics)
    add_quality(result, worker.trial.recipe, worker.recorder, worker.trainer)
    # Short validations tell which metric there is, and at most what learning nothing scores.
    result.metrics, result.curve = kept, result.curve[:1]
    if worker.local_rank == 0:
        write_json(worker.folder / WHOLE_RUN_FILE, whole_run.to_json())
    worker.report(result)


def _predict(
    worker: Worker,
    short: ShortEpochs,
    hooks: dict[str, HookCost],
    loggers: overhead.Loggers,
    saving: list[overhead.CheckpointSchedule],
    start_s: float,
) -> WholeRun:
    trainer, epochs = worker.trainer, [*short.warmup, *short.timed]
    paces = prediction.paces(short.timed, short.real_batches)
    for owner, hook in hooks.items():
        hook.pace = paces[owner]
    logging = paces[overhead.LOGGING]
    if sum(len(epoch.steps) - 1 for epoch in short.timed) < trainer.log_every_n_steps:  # so none may have come up
        logging.step = logging.validation / trainer.log_every_n_steps
    steps_per_epoch = _steps_per_epoch(trainer, epochs)
    step_seconds = sum(pace.step for pace in paces.values())
    planned = worker.length.planned_steps(steps_per_epoch) if worker.length else None
    steps = planned or math.ceil(LONG_RUN_SECONDS / step_seconds)
    counts = prediction.counts_of(trainer, steps, steps_per_epoch, steps * step_seconds, saving)
    counts.is_known = planned is not None
    (containers_before, bytes_before), (containers, held) = short.held
    timed_steps = sum(len(epoch.steps) for epoch in short.timed)
    return WholeRun(
        counts=counts,
        start_s=start_s,
        setup_s=prediction.one_off_seconds(short.before_training, short.warmup, short.timed),
        exit_s=worker.parked.seconds_to_exit if worker.parked else 0,
        guard_s=trainer.trainperf.run.guard.check_seconds * (checks_in(steps * trainer.accumulate_grad_batches) - 1),
        loop=paces[LOOP],
        logging=logging,
        hooks=[hook for hook in hooks.values() if hook.pace != Durations()],
        data_wait=trainer.trainperf.monitor.clock.steady.speed().get(metrics.DATA_WAIT),
        steps_per_epoch=steps_per_epoch,
        validation_batches=int(sum(filter(math.isfinite, short.real_batches))),
        is_validation_whole=all(map(math.isfinite, short.real_batches)),
        log_every_n_steps=trainer.log_every_n_steps,
        reloads_loaders=bool(trainer.reload_dataloaders_every_n_epochs),
        unmeasured_loggers=loggers.unmeasured,
        kept_containers=[
            name for name, size in containers.items() if size >= containers_before.get(name, 0) + timed_steps
        ],
        kept_bytes=(held - bytes_before) / timed_steps,
    )


def _steps_per_epoch(trainer: Any, epochs: list[Epoch]) -> int | None:
    if math.isfinite(batches := trainer.num_training_batches):
        return math.ceil(batches / trainer.accumulate_grad_batches)
    return next((len(epoch.steps) for epoch in reversed(epochs) if not epoch.was_cut), None)
