"""Gather the evidence for a diagnosis: what the run is made of, and the operators and layouts of a replayed step."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import BatchNorm, Convolution, dynamo_counters
from trainperf.core.run import Run
from trainperf.data.batching import Share
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.costs import input_pipeline
from trainperf.errors import describe_error
from trainperf.measure.audit import MODULE_SCOPE, OperatorAudit, misaligned, module_scopes, scope
from trainperf.measure.flops import bandwidth, matmul_rate
from trainperf.measure.memory import MB, device_peak, is_out_of_memory
from trainperf.measure.operators import Roofline, add_profile
from trainperf.records.applied import Ledger
from trainperf.records.evidence import Evidence
from trainperf.records.trial import TRACE_FILE
from trainperf.settings import Settings
from trainperf.techniques.micro_batches.slicing import slice_by_shape
from trainperf.techniques.order import explain_error
from trainperf.techniques.precision import AUTOCAST_DTYPES, best_precision, has_hardware, tf32
from trainperf.techniques.threads import threads
from trainperf.worker.replays.recording import RecordedBatch
from trainperf.worker.replays.steps import prepare_step, training


def describe(run: Run) -> Evidence:
    """What can be told without a step."""
    loader = run.loaders.train.loader
    evidence = Evidence(
        left_out=run.adapter.left_out(Settings(batch_size=2, micro_batch_size=1, devices=2, strategy="fsdp")),
        best_precision=best_precision(run.device),
        graph_breaks=[reason.strip().splitlines()[0] for reason in dynamo_counters().get("graph_break", ())],
        own_data_module=isinstance(loader, ImageLoader),
        decodes_files=isinstance(loader, ImageLoader) and loader.decodes_files,
        allocated_mb=device_peak(run.device) / MB or None,
        has_convolutions=any(isinstance(layer, Convolution) for layer in run.model.modules())
        or any(weight.dim() in (4, 5) for weight in run.model.parameters()),
        has_batch_norm=any(isinstance(layer, BatchNorm) and layer.training for layer in run.model.modules()),
    )
    if isinstance(loader, DataLoader):
        with contextlib.suppress(Exception):  # such as a dataset whose keys are no positions
            evidence.pipeline = input_pipeline(loader)
    return evidence


def profile(run: Run, recorded: RecordedBatch, divisor: int, folder: Path | None) -> Evidence:
    """Of a part of the batch, uncompiled and without recomputation, which would hide operators."""
    roofline = Roofline(peak_rate(run), bandwidth(run.device))
    samples = recorded.share.samples
    size = min(max(min(2, samples), samples // divisor), run.loaders.micro_batch_size or samples)
    while True:
        try:
            with torch.compiler.set_stance("force_eager"):
                return _profile(run, _part(recorded, size), roofline, folder)
        except Exception as error:
            if is_out_of_memory(error) and size > 1:
                size //= 2
            elif size < samples and divisor > 1:  # the step may have its batch size built in
                size, divisor = samples, 1
            else:
                raise
        gc.collect()  # only now has the error let go of the step's tensors


def peak_rate(run: Run) -> float:
    """One rank's matrix-multiply rate, in the fastest format that the run could have used for its products."""
    precision, device = run.ledger.applied.precision, run.device
    is_half = precision in AUTOCAST_DTYPES and has_hardware(precision, device)
    with contextlib.ExitStack() as undo:
        undo.callback(threads(run.ledger.applied.threads))
        if has_hardware("tf32", device):  # convolutions use it by default
            undo.callback(tf32(device))
        return matmul_rate(device, AUTOCAST_DTYPES[precision] if is_half else torch.float32)


def _part(recorded: RecordedBatch, size: int) -> RecordedBatch:
    part = slice_by_shape(recorded.batch, recorded.share.samples, (0, size))
    is_whole = size == recorded.share.samples or part is recorded.batch
    return recorded if is_whole else dataclasses.replace(recorded, batch=part, share=Share(size, size))


def _profile(run: Run, recorded: RecordedBatch, roofline: Roofline, folder: Path | None) -> Evidence:
    evidence = Evidence(peak_flops=roofline.flops, bandwidth=roofline.bandwidth, misaligned=misaligned(run.model))
    plain = Settings(checkpointing="none") if run.ledger.applied.checkpointing != "none" else Settings()
    with run.using(plain) as variant, training(variant):
        audit, step = _audit(variant, recorded), prepare_step(variant, recorded)
        profiler = torch.profiler.profile(record_shapes=True)
        with profiler, module_scopes(run.model), scope(MODULE_SCOPE + audit.root):
            step()
    if folder:
        profiler.export_chrome_trace(str(folder / TRACE_FILE))
    add_profile(evidence, list(profiler.events()), audit, roofline, run.device.type == "cuda")
    evidence.layouts, evidence.syncs = audit.layouts, dict(audit.syncs)
    evidence.profiled_samples, evidence.progress_bar_lines = recorded.share.samples, sorted(audit.progress_bar_lines)
    evidence.flops_per_sample = sum(flops for flops, _ in audit.operators.values()) / max(1, recorded.share.samples)
    if not run.ledger.applied.channels_last and any(row.convolution for row in evidence.layouts):
        nhwc = plain.with_changes(channels_last=True)
        with _layout_errors_kept(evidence), run.using(nhwc) as variant, training(variant):
            evidence.layouts_if_channels_last = _audit(variant, recorded).layouts
    return evidence


def _audit(run: Run, recorded: RecordedBatch) -> OperatorAudit:
    audit, step = OperatorAudit(run.model), prepare_step(run, recorded)
    with contextlib.ExitStack() as undo, audit.watching():
        for name in ("log", "log_dict") if hasattr(run.model, "log_dict") else ():
            wrap(undo, run.model, name)(audit.log)
        step()
    return audit


@contextlib.contextmanager
def _layout_errors_kept(evidence: Evidence) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        explained = explain_error(error, Ledger(Settings(channels_last=True)))
        evidence.channels_last_breaks = describe_error(explained or error)
