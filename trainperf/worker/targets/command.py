"""The hook in a command that was started for trials: the script runs up to its first `Trainer.fit`, and no further.

This is loaded before the script's first line, so it imports no library.
"""

import functools
import inspect
import os
import signal
import traceback
from pathlib import Path
from typing import Any, NoReturn

from trainperf._utils import pauses
from trainperf._utils.patch import wrap
from trainperf.bootstrap import plan
from trainperf.bootstrap.imports import import_or_exit, when_imported, when_lightning_is_imported
from trainperf.bootstrap.startup import HOOKED_FILE, end_command, refuse
from trainperf.worker import rank_readers
from trainperf.worker.cpu_fallback import install_cpu_fallback
from trainperf.worker.seeds import shift_seeds

# While this is not empty, a fit is a tuner's, a callback's or a trial's, and not the workload.
_within: list[Any] = []
# The handle of the hook that watches for a training outside any Trainer.
_optimizer_hooks: list[Any] = []


def install(folder: str, seed: int, is_rank: bool, launched_by: dict[str, str | None]) -> None:
    """`launched_by` holds a launcher's variables as they were when the command was started."""
    Path(folder, HOOKED_FILE).touch()
    shift_seeds(seed)
    rank_readers.watch_environment(os.environ)
    when_imported("torch.optim.optimizer", functools.partial(_stop_other_trainings, Path(folder)))
    when_lightning_is_imported(functools.partial(_patch, Path(folder), is_rank, launched_by, pauses.clock()))


def _stop_other_trainings(folder: Path, optimizers: Any) -> None:
    """A plain loop, or another library's trainer, would train to its end before we learn that no `fit` is coming."""

    def before_step(optimizer: Any, *_: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        # A step without gradients only quietens a scheduler's warning.
        if not _within and any(weight.grad is not None for weight in weights):
            frames = [frame for frame in traceback.extract_stack()[:-1] if "-packages/" not in frame.filename]
            where = f" from {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
            _refuse(
                folder,
                f"The command trains without a Lightning Trainer: it calls {type(optimizer).__name__}.step{where}. "
                "It was stopped before that first step. Trials need Trainer.fit; in a loop of your own, use "
                "trainperf.optimize and trainperf.Meter.",
            )

    _optimizer_hooks.append(optimizers.register_optimizer_step_pre_hook(before_step))


def _patch(folder: Path, is_rank: bool, launched_by: dict[str, str | None], started: float, package: Any) -> None:
    install_cpu_fallback(package)
    rank_readers.watch_trainers(package)

    def let_pass(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        _within.append(owner)
        try:
            return original(owner, *args, **kwargs)
        finally:
            _within.pop()

    for name in ("validate", "test", "predict"):
        wrap(None, package.Trainer, name)(let_pass)
    for name in ("lr_find", "scale_batch_size"):
        wrap(None, package.tuner.Tuner, name)(let_pass)

    @wrap(None, package.Trainer, "fit")
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _within:
            return original(trainer, *args, **kwargs)
        arguments = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        del arguments["self"]
        seconds = pauses.clock() - started
        if os.environ.get("TORCHELASTIC_RUN_ID") != launched_by["TORCHELASTIC_RUN_ID"]:
            _refuse(folder, str(plan.launcher_refusal("torchrun")))
        if os.environ.get("LOCAL_RANK", "0") not in ("0", launched_by["LOCAL_RANK"]):
            while True:  # Lightning started this rank for a validation before `fit`. Only the first rank serves trials.
                signal.pause()
        del os.environ[plan.VARIABLE]  # a Python that a trial starts, such as a spawned loader worker, is no command
        _within.append(trainer)
        _optimizer_hooks.pop().remove()
        with import_or_exit("trainperf._utils.rng").preserve_rng():  # importing a library can draw numbers
            parking = import_or_exit("trainperf.worker.parking")
        parking.park(folder, trainer, arguments, is_rank, seconds)


def _refuse(folder: Path, reason: str) -> NoReturn:
    try:
        refuse(folder, reason)
    finally:
        end_command()
