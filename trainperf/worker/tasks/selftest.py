"""The tasks behind `trainperf selftest`. Each needs a second training to compare with."""

import dataclasses
import gc
import os
import queue
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import pauses
from trainperf._utils.files import write_json
from trainperf.integrations.lightning.attach import attach
from trainperf.integrations.lightning.checkpoints import load_checkpoint, weights_in
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import MB, heap_bytes
from trainperf.records import metrics
from trainperf.records.notes import NoteKind
from trainperf.records.observations import OBSERVATIONS_FILE, Observations
from trainperf.worker.lightning.worker import LightningWorker
from trainperf.worker.selftest.spy import Spy
from trainperf.worker.targets.function import build_workload
from trainperf.worker.targets.workload import Workload

_WARMUP_STEPS, _STOPWATCH_SECONDS = 5, 1.5


def prove(worker: LightningWorker) -> None:
    """Train under the settings, save as `run` does, and compare what was saved with plain Lightning's weights."""
    workload, spy, path = worker.build(), Spy(worker.trial.settings), worker.folder / "last.ckpt"
    worker.attach_for_training(workload, [spy])
    worker.fit(workload)
    worker.trainer.save_checkpoint(path, weights_only=True)
    if worker.rank:
        return
    os.environ.pop("WORLD_SIZE", None)  # the other ranks have ended
    plain = _plain(worker, spy.seen.device)
    start = {name: weight.detach().clone() for name, weight in plain.module.named_parameters()}
    plain.trainer.fit(plain.module, **plain.data)
    trained = plain.module.state_dict()
    spy.seen.error, spy.seen.moved = _distance(trained, weights_in(load_checkpoint(path))), _distance(start, trained)
    write_json(worker.folder / OBSERVATIONS_FILE, dataclasses.asdict(spy.seen))
    worker.report(worker.result("ok"))


def prove_guard(worker: LightningWorker) -> None:
    """Train without the guard and then with it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    (plain, plain_passes), (guarded, passes) = (_train_under(worker, guard) for guard in ("none", "strict"))
    notes = guarded.trainer.trainperf.ledger.notes
    seen = Observations(
        replays=len(passes) - len(plain_passes),
        guard_notes=[note for note in notes if note.kind in (NoteKind.SWITCHED_OFF, NoteKind.NOT_MEASURED)],
        allocator_mb=max(passes) / MB,
        unguarded_mb=max(plain_passes) / MB,
        error=_distance(plain.module.state_dict(), guarded.module.state_dict()),
    )
    write_json(worker.folder / OBSERVATIONS_FILE, dataclasses.asdict(seen))
    worker.report(worker.result("ok"))


def _train_under(worker: LightningWorker, guard: str) -> tuple[Workload, list[int]]:
    """Also the memory at the end of each forward pass. On a GPU it is the peak until then, so backward passes count."""
    settings = worker.trial.settings.with_changes(guard=guard)
    workload, is_cuda = _plain(worker, settings.accelerator), settings.accelerator == "cuda"
    held: queue.SimpleQueue[int] = queue.SimpleQueue()  # a replay takes back what is added to a list
    measure = torch.cuda.max_memory_allocated if is_cuda else heap_bytes
    workload.module.model.register_forward_hook(lambda *_: held.put(measure()))
    attach(workload.trainer, settings).trainperf.monitor.probes = False
    gc.collect()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    before = 0 if is_cuda else heap_bytes()
    workload.trainer.fit(workload.module, **workload.data)
    return workload, [held.get() - before for _ in range(held.qsize())]


def stopwatch(worker: LightningWorker) -> None:
    """Samples a second between two moments at which the device has nothing left to do."""
    settings = worker.trial.settings
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    plain, began, samples = _plain(worker, settings.accelerator), 0.0, 0

    def after_step(trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        nonlocal began, samples
        samples += len(batch[0])
        if batch_idx == _WARMUP_STEPS:
            synchronize(module.device)
            began, samples = pauses.clock(), 0
        elif began and pauses.clock() - began > _STOPWATCH_SECONDS:
            synchronize(module.device)
            worker.report(worker.result("ok", metrics={metrics.SAMPLES_PER_S: samples / (pauses.clock() - began)}))
            raise Done

    plain.trainer.callbacks.append(LambdaCallback(on_train_batch_end=after_step))
    with suppress(Done):
        plain.trainer.fit(plain.module, **plain.data)


def _plain(worker: LightningWorker, accelerator: str) -> Workload:
    trial = worker.trial
    # A batch size changes the training on purpose, so plain Lightning is given it too.
    args = trial.recipe.args | ({"batch": trial.settings.batch_size} if trial.settings.batch_size else {})
    recipe = dataclasses.replace(trial.recipe, args=args, trainer=trial.recipe.trainer | {"accelerator": accelerator})
    return build_workload(recipe, trial.options.seed, worker.folder)


def _distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    """Over the names in `first`. It is NaN if any difference is."""
    gaps = [(value.cpu().double() - second[name].cpu().double()).abs().max() for name, value in first.items()]
    return float(torch.stack(gaps).max())
