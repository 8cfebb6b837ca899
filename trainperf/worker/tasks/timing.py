"""The tasks behind `trainperf bench`: a short pilot for memory, and endless runs that are timed from outside."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import pauses
from trainperf.errors import Unsupported
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.batches import count_samples
from trainperf.measure.clock import compilations
from trainperf.measure.completion import QueueTicker, ticker_for
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import MB, host_bytes, state_bytes
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.waiting import Waiting
from trainperf.records import metrics
from trainperf.records.step_log import LONG_TURN_SECONDS, ask_to_drain
from trainperf.records.trial import Result
from trainperf.settings import DEFAULTS
from trainperf.techniques.blocks import parts
from trainperf.techniques.compile import stop_compiling
from trainperf.worker.context import Worker
from trainperf.worker.quality import add_quality
from trainperf.worker.recorder import rounded
from trainperf.worker.replays.repeat import repeat_first_batches

_PILOT_STEPS = 4
_LEAST_EPOCH = 2  # steps, for its first to be told from the others
_WARMUP_SECONDS, _DRAIN_SECONDS = 0.2, 1.0
# The most that a run may gain, as a share of a turn, from waits that go on while it is frozen.
_TOLERATED_GAIN = 0.005
# Workers that together deliver a batch within this share of a step cannot be what limits it.
_LOADER_SHARE = 0.5


class _StepReporter:
    """Logs each step, and tells the supervisor once the warm-up is over."""

    # From the start of the fit to its first batch: no less than one loader worker needs for a batch.
    first_batch_seconds = math.inf

    def __init__(self, worker: Worker, device: torch.device, in_flight: int = 0, workers: int = 0) -> None:
        self.log, self.folder, self.ticker = worker.log, worker.folder, ticker_for(worker.folder, device)
        self.device, self.in_flight, self.workers = device, in_flight, max(1, workers)
        self.ready, self.compilations, self.steps = False, -1, 0
        self.waiting: Waiting | None = None

    def done(self, samples: int) -> None:
        self.ticker.tick(samples)
        if self.ready:
            return
        queues = isinstance(self.ticker, QueueTicker)
        if queues:  # the warm-up is judged by the host's clock
            torch.cuda.synchronize(self.device)
        if not self.waiting or compilations() != self.compilations:  # the first step, or one that compiled
            if self.waiting:
                self.waiting.stop(1)
            self.compilations, self.steps, self.waiting = compilations(), 0, Waiting()
            return
        self.steps += 1
        seconds = pauses.clock() - self.waiting.start
        if seconds < _WARMUP_SECONDS or (self.steps <= self.in_flight + 1 and seconds < _DRAIN_SECONDS):
            return
        share, length = self.waiting.stop(self.steps)
        if self.first_batch_seconds / self.workers < _LOADER_SHARE * seconds / self.steps:
            self.in_flight, self.workers = 0, 1  # their queue is always full, frozen or not
        # A freeze that falls in a wait hides half of that wait on average. `turn` is the length in seconds for which
        # one such gain in each turn comes to the tolerated share.
        turn = share * (self.workers * length / 2) / _TOLERATED_GAIN
        settle = self.in_flight + 1
        settling = max(LONG_TURN_SECONDS, (settle + 1 + self.workers) * seconds / self.steps)
        settles = turn > settling or queues or self.device.type != "cpu"
        self.ready = True
        stop_compiling()
        if queues:
            ask_to_drain(self.folder)  # at the next step, which the supervisor waits for
        timing = {"settle": settle, "stride": self.workers, "queues": queues} if settles else {"turn": turn}
        self.log.write(ready=timing)


def pilot(worker: Worker) -> None:
    workload = worker.build()
    trainer = worker.attach_for_timing(workload, _PILOT_STEPS)
    monitor, samples_before = trainer.trainperf.monitor, 0

    def start(*_: Any) -> None:
        nonlocal samples_before
        samples_before = monitor.samples  # those of a checkpoint

    def end_after_last_step() -> None:
        # The project's hooks for the end of training may run a test, or load a checkpoint that a pilot never wrote.
        if monitor.steps == _PILOT_STEPS:
            monitor.train_end()
            raise Done

    trainer.callbacks.append(LambdaCallback(on_train_start=start))
    monitor.on_step.append(end_after_last_step)
    with contextlib.suppress(Done):
        worker.fit(workload)
    worker.report(pilot_result(worker, samples_before))


def pilot_result(worker: Worker, samples_before: int) -> Result:
    """What a few steps can tell: not the speed."""
    trainer, monitor = worker.trainer, worker.trainer.trainperf.monitor
    if monitor.samples == samples_before:
        raise Unsupported("There is nothing to time: no whole batch, or no telling how many samples one holds.")
    result = worker.result("ok")
    kept = (metrics.MEMORY, metrics.WARMUP_S, metrics.CACHE_FILL_S)
    result.metrics = {key: value for key, value in result.metrics.items() if key.startswith(kept)}
    result.metrics[metrics.SAMPLES_PER_STEP] = (monitor.samples - samples_before) / max(1, monitor.steps)
    if math.isfinite(batches := trainer.num_training_batches):
        result.metrics[metrics.STEPS_PER_EPOCH] = math.ceil(batches / trainer.accumulate_grad_batches)
    if worker.length and (planned := worker.length.planned_steps()):
        result.metrics[metrics.PLANNED_STEPS] = planned
    return result


def timed(worker: Worker, epoch_starts: bool = True) -> None:
    """Without `epoch_starts`, an epoch's first step counts no samples, and is left out. A survey times those."""
    workload = worker.build()
    trainer = worker.attach_for_timing(workload)
    monitor = trainer.trainperf.monitor
    monitor.probes = False
    if worker.trial.repeats_samples:
        repeat_first_batches(monitor)
    began, steps = 0.0, None
    counted = seen = steps_in_epoch = 0

    def set_up(*_: Any, **__: Any) -> None:
        nonlocal began
        began = pauses.clock()

    def receive_batch(*_: Any) -> None:
        if steps and not monitor.steps:
            steps.first_batch_seconds = pauses.clock() - began

    def start_epoch(*_: Any) -> None:
        nonlocal steps_in_epoch
        steps_in_epoch = 0

    def end_step() -> None:
        nonlocal counted, seen, steps_in_epoch
        has_later_steps = trainer.num_training_batches >= _LEAST_EPOCH * trainer.accumulate_grad_batches
        is_left_out = not epoch_starts and not steps_in_epoch and has_later_steps and not trainer.is_last_batch
        counted += 0 if is_left_out else monitor.samples - seen
        seen, steps_in_epoch = monitor.samples, steps_in_epoch + 1
        assert steps
        steps.done(counted)

    def start(*_: Any) -> None:
        nonlocal steps
        applied = trainer.trainperf.ledger.applied
        # DALI's threads work on one batch together; torch's workers each make their own.
        workers = (applied.workers or 0) if applied.loader == "torch" else 0
        steps = _StepReporter(
            worker, trainer.strategy.root_device, monitor.run.loaders.train.prefetched_batches, workers
        )
        monitor.on_step[:] = [end_step] if worker.rank == 0 else []

    hooks = {"on_train_start": start, "on_train_epoch_start": start_epoch, "on_train_batch_start": receive_batch}
    trainer.callbacks.append(LambdaCallback(setup=set_up, **hooks))
    worker.fit(workload)
    raise Unsupported("The training data ran out for good after a few steps, so it cannot be timed.")


class _ModelCalls(Callback):
    """Notes the model's calls in the first validation step, to repeat them without loading data or scoring."""

    def __init__(self, then: Callable[["_ModelCalls"], None]) -> None:
        self.then = then
        self.recorded: list[tuple[torch.nn.Module, Any, Any]] = []
        self.hooks: list[Any] = []
        self.samples = self.depth = 0

    def on_validation_batch_start(self, trainer: Any, module: LightningModule, batch: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self.samples:
            return
        self.trainer, self.samples = trainer, count_samples(batch, trainer.val_dataloaders)
        for part in (module, *parts(module)):
            self.hooks += [
                part.register_forward_pre_hook(self._enter, with_kwargs=True),
                part.register_forward_hook(self._leave),
            ]

    @torch.compiler.disable
    def _enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not self.depth:
            self.recorded.append((module, args, kwargs))
        self.depth += 1

    @torch.compiler.disable
    def _leave(self, *_: Any) -> None:
        self.depth -= 1

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def on_validation_end(self, trainer: Any, module: LightningModule) -> None:
        if self.recorded and self.samples:
            self.then(self)

    def __call__(self) -> None:
        with self.trainer.precision_plugin.val_step_context():
            for module, args, kwargs in self.recorded:
                module(*args, **kwargs)
        synchronize(self.trainer.strategy.root_device)


def _validate(worker: Worker, then: Callable[[_ModelCalls], None], batches: int | None = None) -> None:
    if worker.ranks > 1:
        raise Unsupported("mode=inference times one device. Use devices=1.")
    workload, calls = worker.build(), _ModelCalls(then)
    trainer = worker.attach(workload, [calls])
    trainer.limit_val_batches = batches or trainer.limit_val_batches
    data = workload.data
    if "train_dataloaders" in data or "val_dataloaders" in data:
        data = {"dataloaders": data.get("val_dataloaders")}
    has_data = data.get("dataloaders", True) is not None
    with contextlib.ExitStack() as undo:
        worker.start_from_weights(undo)
        if has_data:
            ckpt_path = None if worker.trial.options.checkpoint else workload.ckpt_path
            trainer.validate(workload.module, **data, ckpt_path=ckpt_path, verbose=False)
    if not calls.recorded or not calls.samples:
        raise Unsupported("mode=inference needs validation data, and a validation_step that calls the model.")


def inference_pilot(worker: Worker) -> None:
    figures = {}

    def measure(calls: _ModelCalls) -> None:
        device = calls.trainer.strategy.root_device
        calls()
        probe = MemoryProbe(module := calls.trainer.lightning_module, [], [call[1:] for call in calls.recorded], device)
        calls()
        probe.trace.stop()
        sizes = {
            "peak": probe.peak_bytes(),
            "weights": state_bytes(module, [], device)["weights"],
            "host": host_bytes(also=[worker.server]),
        }
        figures.update({f"memory/{name}_mb": size / MB for name, size in sizes.items()})
        calls.trainer.trainperf.ledger.record(batch_size=calls.samples)

    _validate(worker, measure)
    result = worker.result("ok", metrics=rounded(figures))
    for key in ("checkpointing", "fused_optimizer"):
        if key in worker.trial.settings.changed():
            result.no_effect[key], result.applied[key] = "inference has no backward pass", DEFAULTS[key]
    if not worker.trainer.ckpt_path and not worker.trial.options.checkpoint:
        result.notes.append("No checkpoint was given, so the quality is that of the weights as they were built.")
    add_quality(result, worker.trial.recipe, worker.recorder, worker.trainer)
    result.curve = []
    worker.report(result)


def inference_timed(worker: Worker) -> None:
    def repeat(calls: _ModelCalls) -> None:
        steps = _StepReporter(worker, calls.trainer.strategy.root_device)
        for step in itertools.count():
            calls()
            steps.done(step * calls.samples)

    _validate(worker, repeat, batches=1)
