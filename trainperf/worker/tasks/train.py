"""The tasks that train and validate. That behind `trainperf run` also saves, and runs the equivalence check."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils.files import writing
from trainperf._utils.torch_internals import local
from trainperf.errors import Diverged, TrainperfError, Unsupported
from trainperf.integrations.lightning.amp import skipped_last_step
from trainperf.integrations.lightning.checkpoints import load_checkpoint
from trainperf.integrations.lightning.hooks import batch_loss
from trainperf.integrations.lightning.lightning_internals import limit_validation
from trainperf.measure.flops import matmul_rate
from trainperf.records import metrics
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import RESUME_FILE, Result
from trainperf.techniques.precision import AUTOCAST_DTYPES, has_hardware, tf32
from trainperf.techniques.threads import threads
from trainperf.worker.context import Worker
from trainperf.worker.quality import add_quality
from trainperf.worker.recorder import rounded
from trainperf.worker.resuming import ResumeCallback
from trainperf.worker.targets.workload import Workload
from trainperf.worker.tasks.check import add_check

_FEW_STEPS = 10


def train(worker: Worker) -> None:
    options, resume_file = worker.trial.options, worker.folder / RESUME_FILE
    workload, was_interrupted = worker.build(), resume_file.exists()
    trainer, length = workload.trainer, worker.attach_for_training(workload, [ResumeCallback(resume_file)])
    start = None
    if was_interrupted and _has_optimizer(resume_file):
        start, length.continues_trial = resume_file, True
    elif options.checkpoint and _has_optimizer(options.checkpoint):
        start = Path(options.checkpoint)
    else:
        length.extends_past_checkpoint = True
    worker.fit(workload, start)

    result = _result(worker, workload)
    if was_interrupted and start != resume_file:
        result.notes.append("Its checkpoint does not load with weights_only, so it started from the beginning.")
    if options.save != "none":
        _save(result, worker)
    flops_per_sample = add_check(result, worker) if options.check else 0
    if flops_per_sample and metrics.SAMPLES_PER_S in result.metrics:
        flops_per_s = flops_per_sample * result.metrics[metrics.SAMPLES_PER_S]
        with suppress(torch.OutOfMemoryError):
            result.metrics |= rounded({metrics.MFU: flops_per_s / (peak_rate(trainer) * trainer.world_size)})
    worker.report(result)


def quality(worker: Worker) -> None:
    """For `tune`, which only wants to know what is learned. It validates compiled, as the real run will."""
    workload = worker.build()
    losses: list[torch.Tensor] = []
    most = worker.trial.validation_batches

    def keep_loss(trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if (loss := batch_loss(trainer, outputs)) is not None and not skipped_last_step(trainer):
            losses.append(loss)

    worker.attach_for_training(workload, [LambdaCallback(on_train_batch_end=keep_loss)]).counts_from_checkpoint = True
    with ExitStack() as undo:
        if most:
            limit_validation(undo, worker.trainer, lambda real: [min(count, most) for count in real])
        worker.fit(workload)
    result = _result(worker, workload)
    if losses:
        late = float(torch.stack(losses[len(losses) // 2 :]).mean())
        result.metrics |= rounded({metrics.FIRST_LOSS: float(losses[0]), metrics.LATE_LOSS: late})
    worker.report(result)


def _result(worker: Worker, workload: Workload) -> Result:
    _check_outcome(worker, worker.trainer)
    result = worker.result("ok")
    add_quality(result, worker.trial.recipe, worker.recorder, worker.trainer)
    _describe(result, worker.trainer, workload)
    return result


def _save(result: Result, worker: Worker) -> None:
    path = str(worker.folder / "last.ckpt")
    try:
        with writing(worker.folder, "Free some room, or set save=none."):
            worker.trainer.save_checkpoint(path, weights_only=worker.trial.options.save == "weights")
        result.checkpoint = path
    except Exception as error:  # a project that never saves may hold what cannot be pickled
        if isinstance(error, TrainperfError) or worker.ranks > 1:  # the other ranks are waiting for this one
            raise
        result.notes.append(f"The weights could not be saved: {type(error).__name__}: {str(error)[:200]}")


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
    if not all(monitor.run.world.gather(finite)):
        raise Diverged("The weights are no longer finite. Try a lower learning rate.")


def _describe(result: Result, trainer: Any, workload: Workload) -> None:
    monitor, data = trainer.trainperf.monitor, workload.data.get("datamodule")
    result.metrics |= rounded({metrics.TRAIN_SAMPLES: monitor.samples, metrics.TRAIN_SECONDS: monitor.seconds})
    if (timed := monitor.clock.steady.steps) < _FEW_STEPS:
        text = f"Steps timed after the warm-up: {timed}. Train for longer before trusting the speed."
        result.notes.append(Note(text, NoteKind.UNCERTAIN))
    if result.metrics.get(metrics.SKIPPED_STEPS, 0) >= monitor.steps:
        result.notes.append("fp16 skipped every step while it looked for a loss scale, so nothing was learned.")
    if getattr(data, "skip_unreadable", False) is True:
        result.metrics[metrics.SKIPPED_FILES] = getattr(data, "skipped", 0)
    if getattr(data, "synthetic", False) is True:
        text = "Synthetic data: there is no accuracy, and no cost of reading or decoding files."
        result.notes.append(Note(text, NoteKind.DATA))


def peak_rate(trainer: Any) -> float:
    """One rank's matrix-multiply rate, in the fastest format that the run could have used for its products."""
    precision, device = trainer.trainperf.ledger.applied.precision, trainer.strategy.root_device
    is_half = precision in AUTOCAST_DTYPES and has_hardware(precision, device)
    dtype = AUTOCAST_DTYPES[precision] if is_half else torch.float32
    with ExitStack() as undo:
        undo.callback(threads(trainer.trainperf.ledger.applied.threads))
        if has_hardware("tf32", device):  # convolutions use it by default
            undo.callback(tf32(device))
        return matmul_rate(device, dtype)
