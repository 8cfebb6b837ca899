"""Turn all the guards on."""

import os
from typing import Any

from trainperf.bootstrap.folders import DIVERTED, LOGS
from trainperf.bootstrap.imports import around, when_lightning_is_imported
from trainperf.sandbox.checkpoints import divert_checkpoints
from trainperf.sandbox.file_operations import overlay
from trainperf.sandbox.loggers import Sink, mute_class
from trainperf.sandbox.overlay import real_folder
from trainperf.sandbox.services import mute_services


def protect(folder: str | os.PathLike[str]) -> None:
    """For the rest of this process, logs and checkpoints go to `folder`, or nowhere."""
    Sink.root = os.path.join(os.path.abspath(folder), LOGS)
    divert_to(folder)
    divert_checkpoints()
    mute_services()
    when_lightning_is_imported(_mute_lightning)


def divert_to(folder: str | os.PathLike[str]) -> None:
    real_folder.cache_clear()  # the link to the logs now leads elsewhere
    overlay.free.append(os.path.realpath(folder))
    overlay.root = os.path.join(overlay.free[-1], DIVERTED)


def _mute_lightning(package: Any) -> None:
    mute_class(package.loggers.Logger)

    # A profiler writes files and slows the step, and torch's cannot run beside ours.
    @around(package.Trainer, "__init__")
    def construct(original: Any, trainer: Any, *args: Any, **arguments: Any) -> None:
        original(trainer, *args, **arguments | {"profiler": None})
