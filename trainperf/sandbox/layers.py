"""Make layers, and let prepared data outlive them.

What a script changes before `fit`, and what data hooks and build functions change, is noted in its layer. The
supervisor then links that into one shared layer that all later trials read, so nothing is downloaded or prepared twice.
What training writes is never shared: the next trial could resume from it.
"""

import contextlib
import json
import os
import posix  # `os` may be redirected, and would then show the merged view in place of the layer
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainperf.sandbox.state import FILES, Sandbox

# In a layer's folder: on each line, some prepared files with their stamps.
_PREPARED = "prepared.jsonl"
# overlayfs sets this on a folder that was removed and made again.
_REPLACED = "user.overlay.opaque"
Stamps = dict[str, list[int]]


def new_layer(folder: Path) -> str:
    layer = tempfile.mkdtemp(prefix="", dir=folder)
    os.mkdir(f"{layer}/{FILES}")
    return layer


def is_empty(layer: str) -> bool:
    return not posix.listdir(f"{layer}/{FILES}")


@contextlib.contextmanager
def preparing_data() -> Iterator[None]:
    """What is written within it is kept for later trials."""
    before = _stamps(Sandbox.current())
    yield
    note_prepared(before)


def note_prepared(before: Stamps | None = None) -> None:
    """All that this process's layer holds, less what it held `before`."""
    sandbox = Sandbox.current()
    if new := {path: stamp for path, stamp in _stamps(sandbox).items() if stamp != (before or {}).get(path)}:
        with open(f"{sandbox.layers[0]}/{_PREPARED}", "ab", buffering=0) as file:  # one write: ranks share the file
            file.write(json.dumps(new).encode() + b"\n")


def share_prepared(layer: str, shared: str) -> None:
    """Except files that training has changed since. A file's first version stays, as trials may be reading it."""
    prepared: Stamps = {}
    with contextlib.suppress(FileNotFoundError, ValueError), open(f"{layer}/{_PREPARED}", "rb") as file:
        os.unlink(file.name)
        for line in file:
            prepared |= json.loads(line)
    # In the order of their making, in which some file systems list a folder.
    for path, stamp in sorted(prepared.items(), key=lambda item: item[1]):
        source, target = f"{layer}/{FILES}{path}", f"{shared}/{FILES}{path}"
        with contextlib.suppress(OSError):
            if _stamp(status := posix.lstat(source)) != stamp:
                continue
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(target, exist_ok=True)
                os.setxattr(target, _REPLACED, os.getxattr(source, _REPLACED))
            elif not stat.S_ISSOCK(status.st_mode):  # the next trial could not listen there
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.link(source, target, follow_symlinks=False)


def _stamps(sandbox: Sandbox) -> Stamps:
    """Of folders too, and of the files that stand for removed ones: preparing a dataset may rearrange it."""
    root, stamps, folders = f"{sandbox.layers[0]}/{FILES}", {}, [""]
    while folders:
        folder = folders.pop()
        with contextlib.suppress(OSError), posix.scandir(root + folder) as entries:  # another rank may be removing it
            for entry in entries:
                if (path := f"{folder}/{entry.name}") != sandbox.logs:
                    stamps[path] = _stamp(entry.stat(follow_symlinks=False))
                    folders += [path] if entry.is_dir(follow_symlinks=False) else []
    return stamps


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_ino] if stat.S_ISDIR(status.st_mode) else [status.st_ino, status.st_size, status.st_mtime_ns]
