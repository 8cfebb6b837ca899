"""The task behind `trainperf diagnose`: gather the evidence. The supervisor draws the conclusions."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch._dynamo.utils import counters

from trainperf.data.images.image_loader import ImageLoader
from trainperf.data.images.sources import Arrays
from trainperf.errors import Unsupported
from trainperf.files import write_json
from trainperf.measure.audit import MODULE_SCOPE, Audit, misaligned, module_scopes, scope
from trainperf.measure.flops import bandwidth
from trainperf.measure.memory import MB
from trainperf.measure.operators import Roof, summarise
from trainperf.settings import Settings
from trainperf.techniques.precision import best_precision
from trainperf.trainer.attach import attach
from trainperf.trainer.lightning_internals import wrap
from trainperf.trainer.rehearsal import Done, rehearse, side_trainer
from trainperf.trial import EVIDENCE_FILE, TRACE_FILE
from trainperf.worker.context import Worker
from trainperf.worker.recorder import rounded
from trainperf.worker.tasks.phases import Experiments
from trainperf.worker.tasks.train import peak_rate


def diagnose(worker: Worker) -> None:
    workload = worker.build()
    trainer = worker.attach_for_timing(workload)
    experiments = Experiments(trainer)
    worker.log.write(phase="timing the step")
    with contextlib.ExitStack() as undo, contextlib.suppress(Done):
        experiments.install(undo)
        worker.fit(workload)
    if "loader_ms" not in experiments.found:
        raise Unsupported("The module stopped the training before it could be measured.")
    worst = trainer.trainperf.monitor.worst_rank()
    if worker.rank:
        return
    worker.log.write(phase="profiling")
    device, loader = trainer.strategy.root_device, trainer.trainperf.monitor.loaders.train
    roof = Roof(peak_rate(trainer), bandwidth(device))
    evidence = experiments.found | _inspect(worker, trainer, roof)
    evidence |= {
        "peak_flops": roof.flops,
        "bandwidth": roof.bandwidth,
        "best_precision": best_precision(device),
        "graph_breaks": [reason.strip().splitlines()[0] for reason in counters["graph_break"]],
        "decodes_files": isinstance(loader, ImageLoader) and not isinstance(loader.plan.source, Arrays),
        "allocated_mb": torch.cuda.max_memory_allocated(device) / MB if device.type == "cuda" else None,
    }
    write_json(worker.folder / EVIDENCE_FILE, evidence)
    result = worker.result("ok")
    result.metrics = rounded(worst)
    worker.report(result)


def _inspect(worker: Worker, run: Any, roof: Roof) -> dict[str, Any]:
    """Operators and layouts, on one device and one micro-batch. Compiled code and recomputation would hide them."""
    applied, device = run.trainperf.applied, run.strategy.root_device
    kept = {key: applied[key] for key in ("channels_last", "fused_optimizer", "allocator", "threads")}
    kept |= {"precision": applied["precision"]} if applied["precision"] in ("tf32", "bf16", "fp16") else {}
    kept |= {"accelerator": device.type, "devices": (device.index,) if device.type == "cuda" else 1}
    micro = applied["micro_batch_size"] if run.trainperf.monitor.loaders.resizes else None
    settings = Settings(**kept, attention=run.trainperf.settings.attention, batch_size=micro)
    audit, profile, samples, model = _watch(worker, settings, profiled=True)
    profile.export_chrome_trace(str(worker.folder / TRACE_FILE))
    found = summarise(list(profile.events()), audit, roof, device.type == "cuda")
    found |= {"layouts": audit.layouts, "syncs": dict(audit.syncs), "misaligned": misaligned(model)}
    found |= {"flops_per_sample": sum(flops for flops, _ in audit.operators.values()) / max(1, samples)}
    found |= {"profiled_samples": samples, "layouts_if_channels_last": [], "channels_last_breaks": None}
    if not applied["channels_last"] and any(row["convolution"] for row in audit.layouts):
        try:
            found["layouts_if_channels_last"] = _watch(worker, replace(settings, channels_last=True))[0].layouts
        except Unsupported as refusal:
            found["channels_last_breaks"] = str(refusal)
    return found


def _watch(worker: Worker, settings: Settings, profiled: bool = False) -> tuple[Audit, Any, int, torch.nn.Module]:
    """One step under the audit, or a step to warm up, one under the audit and one under the profiler."""
    workload, watching = worker.build(), contextlib.ExitStack()
    audits: list[Audit] = []
    profile = torch.profiler.profile(record_shapes=True)

    def start(trainer: Any, module: torch.nn.Module, *_: Any) -> None:
        if side.trainperf.monitor.steps == profiled:
            audits.append(Audit(module))
            watching.enter_context(audits[0].watching())
        elif audits:
            watching.enter_context(profile)
            watching.enter_context(module_scopes(module))

            @wrap(watching, trainer.strategy, "training_step")
            def step(original: Any, *args: Any, **kwargs: Any) -> Any:
                with scope(MODULE_SCOPE + audits[0].root):
                    return original(*args, **kwargs)

    callback = LambdaCallback(on_train_batch_start=start, on_train_batch_end=lambda *_: watching.close())
    side = attach(side_trainer(workload.module), settings)
    side.callbacks.append(callback)
    side.trainperf.monitor.probes = False
    with watching:
        rehearse(side, workload.module, workload.data, lambda: side.trainperf.monitor.steps == 1 + 2 * profiled)
    return audits[0], profile, side.trainperf.monitor.share.samples, workload.module
