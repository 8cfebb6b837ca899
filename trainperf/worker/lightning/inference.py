"""The tasks behind `trainperf bench mode=inference`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from trainperf.errors import Unsupported
from trainperf.integrations.lightning.lightning_internals import Callback
from trainperf.measure.batches import count_samples
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import MB, host_bytes, state_bytes
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.settings import DEFAULTS
from trainperf.techniques.blocks import parts
from trainperf.worker.lightning.worker import LightningWorker
from trainperf.worker.recorder import rounded
from trainperf.worker.step_reporter import StepReporter


class _ModelCalls(Callback):
    """Notes the model's calls in the first validation step, to repeat them without loading data or scoring."""

    def __init__(self, then: Callable[["_ModelCalls"], None]) -> None:
        self.then = then
        self.recorded: list[tuple[torch.nn.Module, Any, Any]] = []
        self.hooks: list[Any] = []
        self.samples = self.depth = 0

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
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

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self.recorded and self.samples:
            self.then(self)

    def __call__(self) -> None:
        with self.trainer.precision_plugin.val_step_context():
            for module, args, kwargs in self.recorded:
                module(*args, **kwargs)
        synchronize(self.trainer.strategy.root_device)


def _validate(worker: LightningWorker, then: Callable[[_ModelCalls], None], batches: int | None = None) -> None:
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


def inference_pilot(worker: LightningWorker) -> None:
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
    worker.add_quality(result)
    result.curve = []
    worker.report(result)


def inference_timed(worker: LightningWorker) -> None:
    def repeat(calls: _ModelCalls) -> None:
        steps = StepReporter(worker, calls.trainer.strategy.root_device)
        while True:
            calls()
            steps.done(calls.samples)

    _validate(worker, repeat, batches=1)
