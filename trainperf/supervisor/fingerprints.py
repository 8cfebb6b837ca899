"""A digest of a folder of code or of data."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainperf._utils.files import RESULT_FOLDERS

_MAX_CODE_FILES = 5000
# Data up to these limits is hashed by content, which survives a copy or a clone. Larger data, by size and mtime.
_CONTENT_BYTES, _CONTENT_FILES = 64 << 20, 5000
# Beyond this many files only names are hashed, since a stat of each would take too long.
_TIMED_FILES = 200_000
_NOT_INPUT = (*RESULT_FOLDERS, "node_modules", "site-packages", "__pycache__", "lightning_logs", "mlruns", "wandb")
# Files that commands write beside the project, which may also be the data's folder.
_BESIDE_THE_DATA = re.compile(r"mlflow\.db.*|.*\.(json|ya?ml|html|log|out|lock|py|ckpt)")


def folder_digest(root: Path, code: bool) -> str:
    """A digest of a folder's Python files if `code`, or else of its data files. `root` may be one file."""
    paths = python_files(root) if code else _data_files(root)
    stats = _stats(itertools.islice(paths, _TIMED_FILES))
    first = list(itertools.islice(stats, _CONTENT_FILES + 1))
    by_content = code or (len(first) <= _CONTENT_FILES and sum(stat.st_size for _, stat in first) <= _CONTENT_BYTES)
    total = hashlib.sha256()
    for path, stat in itertools.chain(first, stats):
        content = read(path) if by_content else str(stat.st_mtime_ns).encode()
        total.update(os.fsencode(f"{path.removeprefix(str(root))} {stat.st_size} ") + content)
    for path in paths:
        total.update(os.fsencode(path.removeprefix(str(root))))
    return total.hexdigest()


def python_files(root: Path) -> Iterator[str]:
    def files() -> Iterator[str]:
        for folder, folders, names in _walk(root):
            code = [name for name in names if name.endswith(".py")]
            # Below the top, a folder with many files but no Python in it is data, and may be huge.
            if folder != str(root) and not code and len(names) > 100:
                folders.clear()
            yield from (os.path.join(folder, name) for name in code)

    return iter([str(root)]) if root.is_file() else itertools.islice(files(), _MAX_CODE_FILES)


def read(path: str) -> bytes:
    """Nothing for a pipe or a device, or for a file that has gone."""
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else b""
    except OSError:
        return b""


def _data_files(root: Path) -> Iterator[str]:
    if root.is_file():
        yield str(root)
    here = os.getcwd()
    for folder, _, names in _walk(root):
        kept = (name for name in names if folder != here or not _BESIDE_THE_DATA.fullmatch(name))
        yield from (os.path.join(folder, name) for name in kept)


def _walk(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk`, sorted and following links, without hidden files, virtual environments or results."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or "pyvenv.cfg" in names:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_INPUT)
        yield folder, folders, sorted(name for name in names if not name.startswith("."))


def _stats(paths: Iterator[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in paths:
        try:
            yield path, os.stat(path)
        except OSError:
            continue
