"""The sandbox from inside: what each Python process of a trial sets up."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import when_lightning_is_imported
from trainperf.sandbox import overlay
from trainperf.sandbox.builtin import update_loaded_modules
from trainperf.sandbox.copy_on_write import CopyOnWrite
from trainperf.sandbox.direct_reads import DirectReads, watch_file_functions
from trainperf.sandbox.loggers import Sink, mute_class
from trainperf.sandbox.native import Files, redirect_native_libraries
from trainperf.sandbox.redirect import redirect_file_functions
from trainperf.sandbox.services import mute_services
from trainperf.sandbox.state import FILES, Sandbox, is_within
from trainperf.sandbox.uploads import hold_back_uploads

_files: Files | None = None


def install() -> None:
    """Called as Python starts, before the script's first line."""
    global _files
    sandbox = Sandbox.current()
    if sandbox.mechanism == "overlay":
        watch_file_functions(_files := DirectReads(sandbox))
    elif sandbox.mechanism != "off":
        redirect_file_functions(_files := CopyOnWrite(sandbox))
    if _files:
        update_loaded_modules()
        redirect_native_libraries(_files)
    Sink.root = sandbox.logs
    mute_services()
    hold_back_uploads()
    when_lightning_is_imported(_mute_lightning)


def enter_trial(folder: Path, layer: str | None) -> None:
    """Make the trial's folder writable. A freshly forked trial also gets a layer, so that no other sees its writes."""
    sandbox = Sandbox.current()
    is_writable = is_within(os.path.realpath(folder), sandbox.writable)
    sandbox = sandbox if is_writable else sandbox.with_writable(str(folder))
    sandbox = sandbox.with_layer(layer) if layer else sandbox
    if sandbox.mechanism == "overlay" and layer:
        overlay.enter(sandbox)
    elif sandbox.mechanism == "overlay" and not is_writable:
        os.makedirs(folder, exist_ok=True)
        overlay.expose(sandbox.writable[-1], writable=True)
    _use(sandbox)


@contextlib.contextmanager
def discarding_writes(name: str) -> Iterator[None]:
    """What is written within it is seen only within it, by the ranks of this trial that give the same name."""
    with contextlib.ExitStack() as undo:
        if _files:
            outer = Sandbox.current()
            inner = outer.with_layer(f"{outer.layers[0]}/{name}")  # so it is removed with the trial's
            os.makedirs(f"{inner.layers[0]}/{FILES}", exist_ok=True)
            undo.callback(_use, outer)
            if inner.mechanism == "overlay":
                undo.enter_context(overlay.visiting(inner))
            _use(inner)
        yield


def save_logs(folder: Path) -> None:
    """Copy what the project has written to its logger's folder into the trial's."""
    checkpoints = shutil.ignore_patterns("*.ckpt")  # a sweep's would fill the disk
    with contextlib.suppress(OSError):  # there are none, or another rank is still at work on them
        shutil.copytree(Sandbox.current().logs, folder / "logs", symlinks=True, ignore=checkpoints)


def _use(sandbox: Sandbox) -> None:
    os.environ.update(sandbox.environment())
    if _files:
        _files.use(sandbox)


def _mute_lightning(package: Any) -> None:
    mute_class(package.loggers.Logger)

    # A profiler slows the step, and torch's cannot run beside ours.
    @wrap(None, package.Trainer, "__init__")
    def construct(original: Any, trainer: Any, *args: Any, **arguments: Any) -> None:
        original(trainer, *args, **arguments | {"profiler": None})
