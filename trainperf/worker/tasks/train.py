"""The tasks that train and validate. That behind `trainperf run` also saves, and runs the equivalence check."""

from contextlib import suppress
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.files import writing
from trainperf._utils.patch import wrap
from trainperf.errors import Diverged, TrainperfError, Unsupported
from trainperf.records import metrics
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import Result
from trainperf.worker.context import Suspendable, Worker
from trainperf.worker.recorder import rounded
from trainperf.worker.replays.profile import peak_rate

_FEW_STEPS = 10


def train(worker: Worker) -> Suspendable[None]:
    worker.prepare_training(resumable=True)
    yield from worker.train()
    options, result, run = worker.trial.options, _result(worker), worker.monitor.run
    if options.save != "none":
        _save(result, worker)
    flops_per_sample = worker.add_check(result) if options.check else 0
    if flops_per_sample and metrics.SAMPLES_PER_S in result.metrics:
        flops_per_s = flops_per_sample * result.metrics[metrics.SAMPLES_PER_S]
        with suppress(torch.OutOfMemoryError):
            result.metrics |= rounded({metrics.MFU: flops_per_s / (peak_rate(run) * run.world.size)})
    worker.report(result)


def quality(worker: Worker) -> Suspendable[None]:
    """For `tune`, which only wants to know what is learned. It validates compiled, as the real run will."""
    worker.prepare_training(validation_batches=worker.trial.validation_batches)
    losses: list[torch.Tensor] = []

    @wrap(None, worker.monitor, "record_loss")
    def keep_loss(original: Any, loss: torch.Tensor) -> None:
        original(loss)
        if not worker.monitor.run.adapter.skipped_step:
            losses.append(loss)

    yield from worker.train()
    result = _result(worker)
    if losses:
        late = float(torch.stack(losses[len(losses) // 2 :]).mean())
        result.metrics |= rounded({metrics.FIRST_LOSS: float(losses[0]), metrics.LATE_LOSS: late})
    worker.report(result)


def check(worker: Worker) -> Suspendable[None]:
    """The equivalence check by itself, for `tune`."""
    yield from worker.check()


def check_compile(worker: Worker) -> Suspendable[None]:
    """For `compile` alone, on a step with dropout. It compiles anew, to draw what uncompiled code draws."""
    with torch_internals.eager_random_numbers():
        yield from worker.check()


def _result(worker: Worker) -> Result:
    monitor = worker.monitor
    if not monitor.steps:
        raise Unsupported("There was nothing to train on: no whole batch, or the checkpoint had already finished.")
    worker.recorder.check_loss()
    finite = all(torch_internals.local(param).isfinite().all() for param in monitor.run.model.parameters())
    if not all(monitor.run.world.gather(finite)):
        raise Diverged("The weights are no longer finite. Try a lower learning rate.")
    result = worker.result("ok")
    worker.add_quality(result)
    result.metrics |= rounded({metrics.TRAIN_SAMPLES: monitor.samples, metrics.TRAIN_SECONDS: monitor.seconds})
    if (timed := monitor.clock.steady.steps) < _FEW_STEPS:
        text = f"Steps timed after the warm-up: {timed}. Train for longer before trusting the speed."
        result.notes.append(Note(text, NoteKind.UNCERTAIN))
    if result.metrics.get(metrics.SKIPPED_STEPS, 0) >= monitor.steps:
        result.notes.append("fp16 skipped every step while it looked for a loss scale, so nothing was learned.")
    return result


def _save(result: Result, worker: Worker) -> None:
    path = worker.folder / "last.ckpt"
    try:
        with writing(worker.folder, "Free some room, or set save=none."):
            obstacle = worker.save(path)
    except Exception as error:  # a project that never saves may hold what cannot be pickled
        if isinstance(error, TrainperfError) or worker.ranks > 1:  # the other ranks are waiting for this one
            raise
        obstacle = f"{type(error).__name__}: {str(error)[:200]}"
    if obstacle:
        result.notes.append(f"The weights could not be saved: {obstacle}")
    else:
        result.checkpoint = str(path)
