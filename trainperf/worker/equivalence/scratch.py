"""Keep the project's hooks from overwriting, during the check, what they wrote during the real run."""

import builtins
import contextlib
import io
import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

# These write caches, temporary files and the trial's own events, which must really be there.
_TOOLS: tuple[str, ...] = (
    "torch._inductor",
    "torch._dynamo.convert_frame",
    "torch.utils.cpp_extension",
    "triton",
    "numba",
)
_TOOLS += ("tempfile", "multiprocessing", "trainperf.data", "trainperf.worker.recorder")


class _Scratch:
    def __init__(self, folder: str) -> None:
        self.folder, self.thread = folder, threading.get_ident()
        self.places: dict[str, str] = {}

    def applies_to(self, path: Any) -> bool:
        if not isinstance(path, str | os.PathLike) or threading.get_ident() != self.thread:
            return False
        if os.fsdecode(path).startswith(("/dev/", "/proc/", self.folder)):
            return False
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_TOOLS):
                return False
            if "lightning" in module:
                break
        return True

    def to_write(self, path: Any) -> Any:
        if not self.applies_to(path):
            return path
        name = f"{len(self.places)}-{os.path.basename(path)}"
        return self.places.setdefault(os.path.abspath(path), os.path.join(self.folder, name))

    def to_read(self, path: Any) -> Any:
        return self.places.get(os.path.abspath(path), path) if isinstance(path, str | os.PathLike) else path


@contextlib.contextmanager
def writing_to_scratch() -> Iterator[None]:
    """Files that are written go to a temporary folder, where `open` finds them again. Nothing is moved or removed."""
    real_open, real_save = io.open, torch.save
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        scratch = _Scratch(folder)

        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            # `r+` stays as it is: it is how NumPy maps a data set into memory.
            place = scratch.to_read(file) if "r" in mode else scratch.to_write(file)
            return real_open(place, mode, *args, **kwargs)

        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            real_save(obj, scratch.to_write(f), *args, **kwargs)

        def skipped(original: Callable[..., Any]) -> Callable[..., Any]:
            return lambda path, *args, **kwargs: None if scratch.applies_to(path) else original(path, *args, **kwargs)

        patches: list[tuple[Any, str, Any]] = [(builtins, "open", open_file), (io, "open", open_file)]
        patches += [(torch, "save", save), (shutil, "rmtree", skipped(shutil.rmtree))]
        patches += [(os, name, skipped(getattr(os, name))) for name in ("remove", "unlink", "rename", "replace")]
        if opencv := sys.modules.get("cv2"):
            patches.append((opencv, "imwrite", skipped(opencv.imwrite)))
        for owner, name, stand_in in patches:
            undo.enter_context(mock.patch.object(owner, name, stand_in))
        yield
