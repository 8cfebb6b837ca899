"""The tasks behind `trainperf selftest`. Both train with a Lightning Trainer to which nothing is attached."""

import dataclasses
import os
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import pauses
from trainperf._utils.files import write_json
from trainperf.integrations.lightning.checkpoints import load_checkpoint, weights_in
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.flops import synchronize
from trainperf.records import metrics
from trainperf.records.observations import OBSERVATIONS_FILE
from trainperf.worker.context import Worker
from trainperf.worker.selftest.spy import Spy
from trainperf.worker.targets.function import build_workload
from trainperf.worker.targets.workload import Workload

_WARMUP_STEPS, _STOPWATCH_SECONDS = 5, 1.5


def prove(worker: Worker) -> None:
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


def stopwatch(worker: Worker) -> None:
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


def _plain(worker: Worker, accelerator: str) -> Workload:
    trial = worker.trial
    # A batch size changes the training on purpose, so plain Lightning is given it too.
    args = trial.recipe.args | ({"batch": trial.settings.batch_size} if trial.settings.batch_size else {})
    recipe = dataclasses.replace(trial.recipe, args=args, trainer=trial.recipe.trainer | {"accelerator": accelerator})
    return build_workload(recipe, trial.options.seed, worker.folder)


def _distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    """Over the names in `first`. It is NaN if any difference is."""
    gaps = [(value.cpu().double() - second[name].cpu().double()).abs().max() for name, value in first.items()]
    return float(torch.stack(gaps).max())
