"""Track what a read of a dataset depends on outside the process: files, and fresh entropy."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainperf._utils.fingerprint import digest, file_stamp
from trainperf._utils.patch import override, wrap
from trainperf._utils.torch_internals import hide_from_compiler

# These open their first argument in C, where Python's audit hook does not see it.
_NATIVE_READERS = {"cv2": "imread", "torchvision.io.image": "read_file", "torchaudio": "load", "soundfile": "read"}
_CODE_SUFFIXES = (".py", ".pyc", ".so")
_SYSTEM_PATHS = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")
_SHORT_COLLECTION = 8


@dataclass(eq=False)
class Dependencies:
    paths: dict[str, None] = field(default_factory=dict)  # an ordered set
    used_entropy: bool = False

    def add_file(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(path))
            if not name.endswith(_CODE_SUFFIXES) and not name.startswith(_SYSTEM_PATHS) and "__pycache__" not in name:
                self.paths[name] = None


_active: list[Dependencies] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    for dependencies in _active:
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_CREAT):
            dependencies.add_file(args[0])


@functools.cache
def _install_audit_hook() -> None:
    hide_from_compiler(_audit)  # type: ignore[arg-type]
    sys.addaudithook(_audit)  # Python cannot remove one, so it stays, idle


@contextlib.contextmanager
def track_dependencies() -> Iterator[Dependencies]:
    dependencies = Dependencies()

    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        dependencies.add_file(next(iter([*args, *kwargs.values()]), None))
        return original(*args, **kwargs)

    def urandom(count: int) -> bytes:
        dependencies.used_entropy = True
        return os.urandom(count)

    _install_audit_hook()
    with contextlib.ExitStack() as undo:
        for module, function in _NATIVE_READERS.items():
            if hasattr(sys.modules.get(module), function):
                wrap(undo, sys.modules[module], function)(read)
        undo.callback(override(random, "_urandom", urandom))  # an unseeded NumPy generator gets its seed from here
        _active.append(dependencies)
        undo.callback(_active.remove, dependencies)
        yield dependencies


def files_among(values: Iterable[Any]) -> Iterator[str]:
    """The files that the values name. A long collection is searched only if its first item names one."""
    for value in values:
        items: Any = ()
        if isinstance(value, str | os.PathLike) and os.path.isfile(value):
            yield os.path.abspath(value)
        elif isinstance(value, list | tuple | dict):
            items = list(value.values()) if isinstance(value, dict) else value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OU":
            items = np.atleast_1d(value)
        if len(items) > 0 and (len(items) <= _SHORT_COLLECTION or any(files_among(items[:1]))):
            yield from files_among(item for item in items if item is not value)


def file_manifest(paths: Iterable[str | bytes]) -> np.ndarray:
    """A cache record with a digest of the files' sizes and times, followed by their paths."""
    names = list(map(os.fsencode, paths))
    return np.frombuffer(b"\0".join([digest(list(map(file_stamp, names))).encode(), *names]), np.uint8)


def files_are_unchanged(manifest: np.ndarray) -> bool:
    return np.array_equal(file_manifest(manifest.tobytes().split(b"\0")[1:]), manifest)
