"""The tasks that train and validate. That behind `trainperf run` also saves, and checks the settings against fp32."""

import gc
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from trainperf import metrics
from trainperf.errors import Diverged, Unsupported
from trainperf.files import writing
from trainperf.measure.flops import matmul_rate
from trainperf.measure.memory import local
from trainperf.techniques.compile import stop_compiling
from trainperf.techniques.precision import has_hardware, tf32
from trainperf.techniques.threads import threads
from trainperf.trainer.checkpoints import load_checkpoint
from trainperf.trial import RESUME_FILE, Result
from trainperf.worker.context import Worker, set_length
from trainperf.worker.equivalence import check_equivalence
from trainperf.worker.quality import choose_metric, goal_of, plain_names
from trainperf.worker.recorder import rounded
from trainperf.worker.resuming import Resumable
from trainperf.worker.targets.workload import Workload

_FEW_STEPS = 10


def train(worker: Worker) -> None:
    options, resume = worker.trial.options, worker.folder / RESUME_FILE
    workload, was_resumable = worker.build(), resume.exists()
    set_length(workload.trainer, options.max_steps, options.max_epochs)
    trainer = worker.attach(workload, [Resumable(resume)])
    start = resume if was_resumable and _has_optimizer(resume) else None
    with ExitStack() as undo:
        if options.checkpoint and not start:
            if _has_optimizer(options.checkpoint):
                start = Path(options.checkpoint)
            else:
                worker.start_from_weights(undo)
        trainer.fit(workload.module, **workload.data, ckpt_path=start, weights_only=True)
    _check_outcome(worker, trainer)

    result = worker.result("ok")
    add_quality(result, worker)
    _describe(result, trainer, workload)
    if was_resumable and start != resume:
        result.notes.append("Its checkpoint does not load with weights_only, so it started afresh.")
    if options.save != "none":
        result.checkpoint = str(worker.folder / "last.ckpt")
        with writing(worker.folder, "Free some room, or set save=none."):
            trainer.save_checkpoint(result.checkpoint, weights_only=options.save == "weights")
    worker.report(result)  # whatever becomes of the check, the result stands

    worker.log.write(phase="checking")
    workload.module.zero_grad()
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
    gc.collect()
    try:
        _check(result, worker, trainer)
    except Exception as error:
        result.notes.append(f"The equivalence check could not run: {type(error).__name__}: {str(error)[:200]}")
    worker.report(result)


def quality(worker: Worker) -> None:
    """For `tune`, which only wants to know what is learned."""
    workload = worker.build()
    set_length(workload.trainer, worker.trial.options.max_steps, worker.trial.options.max_epochs)
    trainer = worker.attach(workload, [])
    monitor = trainer.trainperf.monitor
    monitor.on_step.append(lambda: stop_compiling() if monitor.warmed_up else None)
    with ExitStack() as undo:
        worker.start_from_weights(undo)
        trainer.fit(workload.module, **workload.data)
    _check_outcome(worker, trainer)
    result = worker.result("ok")
    add_quality(result, worker)
    _describe(result, trainer, workload)
    worker.report(result)


def _has_optimizer(path: str | Path) -> bool:
    try:
        return "optimizer_states" in load_checkpoint(path)
    except Exception:  # loading its weights will say what is wrong
        return False


def _check_outcome(worker: Worker, trainer: Any) -> None:
    monitor = trainer.trainperf.monitor
    if not monitor.steps:
        raise Unsupported("There was nothing to train on: no whole batch, or the checkpoint had already finished.")
    worker.recorder.check_loss()
    finite = all(local(param).isfinite().all() for param in trainer.lightning_module.parameters())
    if not all(monitor.from_all_ranks(finite)):
        raise Diverged("The weights are no longer finite. Try a lower learning rate.")


def add_quality(result: Result, worker: Worker) -> None:
    recipe, history = worker.trial.recipe, worker.recorder.validations
    if not history:
        choose_metric([], recipe.metric)
        return
    for found in history:
        for usual, name in plain_names(found).items():
            found[usual] = found[name]
    if any(found.get(metrics.VAL_ACCURACY, 0) > 1 for found in history):  # the module logs a percentage
        history = [found | {metrics.VAL_ACCURACY: found[metrics.VAL_ACCURACY] / 100} for found in history]
    last = {key: value for key, value in history[-1].items() if not key.startswith("_")}
    if not math.isfinite(last.get(metrics.VAL_LOSS, 0)):
        raise Diverged(f"The validation loss is {last[metrics.VAL_LOSS]}. Try a lower learning rate, or fp32.")
    result.metrics |= rounded(last)
    result.metric = choose_metric(last, recipe.metric)
    if result.metric:
        result.goal = recipe.goal or goal_of(result.metric)
        points = ([found["_samples"], found["_seconds"], found.get(result.metric, math.nan)] for found in history)
        result.curve = [[float(f"{value:.7g}") for value in point] for point in points if math.isfinite(point[2])]
    elif last:
        result.notes.append(f"No quality metric was found among {', '.join(last)}. Name one with recipe.metric.")


def _describe(result: Result, trainer: Any, workload: Workload) -> None:
    monitor, data = trainer.trainperf.monitor, workload.data.get("datamodule")
    result.metrics |= rounded({metrics.TRAIN_SAMPLES: monitor.samples, metrics.TRAIN_SECONDS: monitor.seconds})
    if (timed := monitor.clock.steady.steps) < _FEW_STEPS:
        result.notes.append(f"Steps timed after the warm-up: {timed}. Train for longer before trusting the speed.")
    if result.metrics.get(metrics.SKIPPED_STEPS, 0) >= monitor.steps:
        result.notes.append("fp16 skipped every step while it looked for a loss scale, so nothing was learned.")
    if getattr(data, "skip_unreadable", False) is True:
        skipped = result.metrics[metrics.SKIPPED_FILES] = getattr(data, "skipped", 0)
        result.notes += [f"Unreadable files left out: {skipped}."] if skipped else []
    if getattr(data, "synthetic", False) is True:
        result.notes.append("Synthetic data: there is no accuracy, and no cost of reading or decoding files.")


def _check(result: Result, worker: Worker, trainer: Any) -> None:
    check = check_equivalence(trainer, worker.build, worker.environment)
    found = {metrics.GRADIENT_ERROR: check.error}
    result.notes += [check.warning] if check.warning else []
    if check.flops_per_sample and metrics.SAMPLES_PER_S in result.metrics:
        rate = peak_rate(trainer) * trainer.world_size
        found[metrics.MFU] = check.flops_per_sample * result.metrics[metrics.SAMPLES_PER_S] / rate
    result.metrics |= rounded(found)


def peak_rate(trainer: Any) -> float:
    """One rank's matrix-multiply rate, in the fastest format that the run could have used for its products."""
    precision, device = trainer.trainperf.ledger.applied.precision, trainer.strategy.root_device
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = dtypes[precision] if precision in dtypes and has_hardware(precision, device) else torch.float32
    with ExitStack() as undo:
        undo.callback(threads(trainer.trainperf.ledger.applied.threads))
        if has_hardware("tf32", device):  # convolutions use it by default
            undo.callback(tf32(device))
        return matmul_rate(device, dtype)
