"""The hook in a command that was started for trials: the script runs up to its first `Trainer.fit`, and no further.

This is loaded before the script's first line, so it imports no library.
"""

import contextlib
import functools
import inspect
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainperf._utils import pauses
from trainperf.bootstrap import plan
from trainperf.bootstrap.imports import around, import_or_exit, when_lightning_is_imported
from trainperf.bootstrap.startup import HOOKED_FILE
from trainperf.sandbox.checkpoints import guard_folders_of, strictly
from trainperf.sandbox.protect import protect
from trainperf.worker import rank_readers
from trainperf.worker.cpu_fallback import rescue_construction
from trainperf.worker.seeds import keeping_random_state, shift_seeds

# While this is not empty, a fit is a tuner's, a callback's or a trial's, and not the workload.
_within: list[Any] = []


def install(folder: str, seed: int, is_rank: bool, launched_by: dict[str, str | None]) -> None:
    """`launched_by` holds a launcher's variables as they were when the command was started."""
    Path(folder, HOOKED_FILE).touch()
    protect(folder)
    shift_seeds(seed)
    rank_readers.watch_environment(os.environ)
    when_lightning_is_imported(functools.partial(_patch, Path(folder), is_rank, launched_by, pauses.clock()))


def _patch(folder: Path, is_rank: bool, launched_by: dict[str, str | None], started: float, package: Any) -> None:
    rescue_construction(package)
    rank_readers.watch_trainers(package)

    def let_pass(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        with _passing(owner):
            return original(owner, *args, **kwargs)

    for name in ("validate", "test", "predict"):
        around(package.Trainer, name)(let_pass)
    for name in ("lr_find", "scale_batch_size"):
        around(package.tuner.Tuner, name)(let_pass)

    @around(package.Trainer, "fit")
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _within:
            return original(trainer, *args, **kwargs)
        arguments = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        del arguments["self"]
        seconds = pauses.clock() - started
        refusal = None
        if os.environ.get("TORCHELASTIC_RUN_ID") != launched_by["TORCHELASTIC_RUN_ID"]:
            refusal = str(plan.launcher_refusal("torchrun"))
        elif os.environ.get("LOCAL_RANK", "0") not in ("0", launched_by["LOCAL_RANK"]):
            while True:  # Lightning started this rank for a validation before `fit`. The first rank speaks for it.
                signal.pause()
        del os.environ[plan.VARIABLE]  # what a trial starts, such as a loader's spawned workers, needs no hook
        _within.append(trainer)
        with keeping_random_state():  # importing a library can draw numbers
            parking = import_or_exit("trainperf.worker.parking")
        parking.park(folder, trainer, arguments, is_rank, refusal, seconds)


@contextlib.contextmanager
def _passing(owner: Any) -> Iterator[None]:
    if not _within and hasattr(owner, "checkpoint_callbacks"):
        guard_folders_of(owner)
    _within.append(owner)
    try:
        with strictly():
            yield
    finally:
        _within.pop()
