"""The task behind `trainperf diagnose`: gather the evidence. The supervisor draws the conclusions."""

import contextlib
import gc
import math
import traceback
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from trainperf._utils.files import write_json
from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import dynamo_counters
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.costs import input_pipeline
from trainperf.errors import Unsupported
from trainperf.integrations.lightning.attach import attach
from trainperf.integrations.lightning.rehearsal import Done, rehearse, side_trainer
from trainperf.measure.audit import MODULE_SCOPE, OperatorAudit, misaligned, module_scopes, scope
from trainperf.measure.flops import bandwidth
from trainperf.measure.memory import MB, device_peak, is_out_of_memory
from trainperf.measure.operators import Roofline, add_profile
from trainperf.records.evidence import Evidence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import EVIDENCE_FILE, TRACE_FILE
from trainperf.settings import Settings
from trainperf.techniques.precision import best_precision
from trainperf.worker.lightning.worker import LightningWorker
from trainperf.worker.recorder import rounded
from trainperf.worker.tasks.phases import SECONDS, StepBreakdown
from trainperf.worker.tasks.train import peak_rate

_OUR_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")


def diagnose(worker: LightningWorker, inspects: bool = True) -> None:
    """Each stage reports what is known so far, since the budget or the host's memory may end the process at any."""
    workload = worker.build()
    trainer = worker.attach_for_timing(workload)
    evidence, monitor = Evidence(), trainer.trainperf.monitor
    figures: dict[str, float] = {}

    def report(*notes: Note) -> None:
        if not worker.rank:
            write_json(worker.folder / EVIDENCE_FILE, evidence.to_json())
            result = worker.result("ok", notes=list(notes))
            result.metrics = rounded(figures)
            worker.report(result)

    def publish() -> None:
        loader, device = monitor.run.loaders.train.loader, trainer.strategy.root_device
        figures.update(monitor.worst_rank())
        evidence.best_precision = best_precision(device)
        evidence.graph_breaks = [reason.strip().splitlines()[0] for reason in dynamo_counters().get("graph_break", ())]
        evidence.own_data_module = isinstance(loader, ImageLoader)
        evidence.decodes_files = isinstance(loader, ImageLoader) and loader.decodes_files
        evidence.allocated_mb = device_peak(device) / MB or None
        evidence.has_convolutions = any(weight.dim() in (4, 5) for weight in workload.module.parameters())
        report(*([_not_inspected("the budget or the memory ran out first")] if inspects else []))

    seconds = min(SECONDS, (worker.trial.seconds or math.inf) / 4)
    breakdown = StepBreakdown(trainer, seconds, looks_for_leaks=inspects, publish=publish, evidence=evidence)
    worker.log.write(phase="timing the step")
    with contextlib.ExitStack() as undo, contextlib.suppress(Done):
        breakdown.install(undo)
        worker.fit(workload)
    if not breakdown.finished:
        raise Unsupported("The module stopped the training before it could be measured.")
    publish()
    if worker.rank:
        return
    if isinstance(monitor.run.loaders.train.loader, DataLoader):
        with contextlib.suppress(Exception):  # such as a dataset whose keys are no positions
            evidence.pipeline = input_pipeline(monitor.run.loaders.train.loader)
        write_json(worker.folder / EVIDENCE_FILE, evidence.to_json())
    if not inspects:
        return
    worker.log.write(phase="profiling")
    try:
        _inspect_what_fits(worker, trainer, evidence)
        report()
    except Exception as error:  # such as a module that needs its own callbacks
        traceback.print_exc()
        report(_not_inspected(f"a step on a plain Trainer raised {error!r:.200}"))


def glance(worker: LightningWorker) -> None:
    diagnose(worker, inspects=False)


def _not_inspected(reason: str) -> Note:
    return Note(f"Operators and layouts were not measured: {reason}.", NoteKind.NOT_MEASURED)


def _inspect_what_fits(worker: LightningWorker, trainer: Any, evidence: Evidence) -> None:
    """Unsharded and without recomputation, a step needs more memory than the run's did. So its batch may be halved."""
    ran, device = trainer.trainperf.ledger.applied, trainer.strategy.root_device
    roofline = Roofline(peak_rate(trainer.trainperf.run), bandwidth(device))
    evidence.peak_flops, evidence.bandwidth = roofline.flops, roofline.bandwidth
    batch = ran.micro_batch_size if trainer.trainperf.run.loaders.resizes else None
    while True:
        try:
            return _inspect(worker, trainer, roofline, evidence, batch)
        except (RuntimeError, MemoryError) as error:
            batch = (batch or ran.micro_batch_size or 0) // 2
            if not is_out_of_memory(error) or not batch:
                raise
        gc.collect()  # only now has the error let go of the step's tensors


def _inspect(worker: LightningWorker, trainer: Any, roofline: Roofline, evidence: Evidence, batch: int | None) -> None:
    """Operators and layouts, on one device and one micro-batch. Compiled code and recomputation would hide them."""
    ran, device = trainer.trainperf.ledger.applied, trainer.strategy.root_device
    is_ours = ran.precision in _OUR_PRECISIONS
    arguments = {} if is_ours else {"precision": ran.precision}  # one of Lightning's, such as 64-true
    settings = Settings(
        precision=ran.precision if is_ours else None,  # type: ignore[arg-type]
        channels_last=ran.channels_last,
        fused_optimizer=ran.fused_optimizer,
        allocator=ran.allocator,
        threads=ran.threads,
        attention=trainer.trainperf.settings.attention,
        accelerator=device.type,
        devices=(device.index,) if device.type == "cuda" else 1,
        batch_size=batch,
    )
    audit, profile, samples, model = _watch(worker, settings, arguments, profiled=True)
    profile.export_chrome_trace(str(worker.folder / TRACE_FILE))
    add_profile(evidence, list(profile.events()), audit, roofline, device.type == "cuda")
    evidence.layouts, evidence.syncs, evidence.misaligned = audit.layouts, dict(audit.syncs), misaligned(model)
    evidence.profiled_samples, evidence.progress_bar_lines = samples, sorted(audit.progress_bar_lines)
    evidence.flops_per_sample = sum(flops for flops, _ in audit.operators.values()) / max(1, samples)
    if not ran.channels_last and any(row.convolution for row in evidence.layouts):
        try:
            audit, *_ = _watch(worker, settings.with_changes(channels_last=True), arguments)
            evidence.layouts_if_channels_last = audit.layouts
        except Unsupported as refusal:
            evidence.channels_last_breaks = str(refusal)


def _watch(
    worker: LightningWorker, settings: Settings, arguments: dict[str, Any], profiled: bool = False
) -> tuple[OperatorAudit, Any, int, torch.nn.Module]:
    """One step under the audit. If `profiled`: a step to warm up, one under the audit and one under the profiler."""
    workload, watching = worker.build(), contextlib.ExitStack()
    audited_step, steps = (1, 3) if profiled else (0, 1)
    audits: list[OperatorAudit] = []
    profile = torch.profiler.profile(record_shapes=True)

    def start(trainer: Any, module: torch.nn.Module, *_: Any) -> None:
        if side.trainperf.monitor.steps == audited_step:
            audits.append(OperatorAudit(module))
            watching.enter_context(audits[0].watching())
            for name in ("log", "log_dict"):
                wrap(watching, module, name)(audits[0].log)
        elif audits:
            watching.enter_context(profile)
            watching.enter_context(module_scopes(module))

            @wrap(watching, trainer.strategy, "training_step")
            def step(original: Any, *args: Any, **kwargs: Any) -> Any:
                with scope(MODULE_SCOPE + audits[0].root):
                    return original(*args, **kwargs)

    callback = LambdaCallback(on_train_batch_start=start, on_train_batch_end=lambda *_: watching.close())
    side = attach(side_trainer(workload.module, **arguments), settings)
    side.trainperf.is_guarded = False
    side.callbacks.append(callback)
    side.trainperf.monitor.probes = False
    with watching:
        rehearse(side, workload.module, workload.data, lambda: side.trainperf.monitor.steps == steps)
    return audits[0], profile, side.trainperf.run.share.samples, workload.module
