"""See what a read of a data set draws on from outside: files, and fresh entropy."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

from trainperf._utils.files import digest
from trainperf._utils.torch_internals import hide_from_compiler
from trainperf.data.loader.state import stamp

# These open their first argument in C, where Python's audit hook does not see it.
_READERS = {"cv2": "imread", "torchvision.io.image": "read_file", "torchaudio": "load", "soundfile": "read"}
_NOT_DATA = (".py", ".pyc", ".so")
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")


@dataclass(eq=False)
class Watch:
    paths: dict[str, None] = field(default_factory=dict)
    took_entropy: bool = False

    def opened(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(path))
            if not name.endswith(_NOT_DATA) and not name.startswith(_SYSTEM) and "__pycache__" not in name:
                self.paths[name] = None


_watches: list[Watch] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    for watch in _watches:
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_CREAT):
            watch.opened(args[0])


@functools.cache
def _start_auditing() -> None:
    hide_from_compiler(_audit)  # type: ignore[arg-type]
    sys.addaudithook(_audit)  # Python cannot remove one, so it stays, idle


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()

    def reader(original: Any, *args: Any, **kwargs: Any) -> Any:
        watch.opened(next(iter([*args, *kwargs.values()]), None))
        return original(*args, **kwargs)

    def entropy(count: int) -> bytes:
        watch.took_entropy = True
        return os.urandom(count)

    _start_auditing()
    with contextlib.ExitStack() as undo:
        for name, function in _READERS.items():
            if original := getattr(sys.modules.get(name), function, None):
                undo.enter_context(mock.patch.object(sys.modules[name], function, functools.partial(reader, original)))
        # A NumPy generator that is made without a seed takes one from here.
        undo.enter_context(mock.patch.object(random, "_urandom", entropy, create=True))
        _watches.append(watch)
        undo.callback(_watches.remove, watch)
        yield watch


def files_named(values: Iterable[Any]) -> Iterator[str]:
    """The files among a data set's attributes. A collection counts if its first member names one."""
    for value in values:
        if isinstance(value, str | os.PathLike):
            if os.path.isfile(value):
                yield os.path.abspath(value)
        elif isinstance(value, list | tuple | dict) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
            members: Any = (
                list(value.values())
                if isinstance(value, dict)
                else np.atleast_1d(value)
                if isinstance(value, np.ndarray)
                else value
            )
            if len(members) <= 8 or any(files_named(members[:1])):
                yield from files_named(member for member in members if member is not value)


def files_record(paths: Iterable[str]) -> tuple[np.ndarray, str]:
    """The paths, and a digest of their sizes and times, as a record of a cache."""
    names = np.frombuffer(b"\0".join(map(os.fsencode, paths)), np.uint8)
    return names, _stamps(names)


def files_are_unchanged(record: tuple[np.ndarray, str]) -> bool:
    return _stamps(record[0]) == record[1]


def _stamps(names: np.ndarray) -> str:
    return digest([stamp(name) for name in names.tobytes().split(b"\0")])
