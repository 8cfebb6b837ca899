"""List and remove trainperf's caches. Anything else in the cache folder is never touched."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trainperf._utils.files import cache_home, read_json, write_json, writing

SAMPLES = "samples"
_DESCRIPTION_VERSION = 1
_OTHER_CACHES = {
    "index": "file indexes of image folders",
    "text": "tokenized text",
    "downloads": "downloaded datasets",
    "models": "names of torchvision's and timm's models",
    "benchmarks": "benchmark data",
    "digits-v1.npy": "the digits dataset",
}


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    what: str
    bytes: int
    written: float


def describe(cache: Path, source: str | bytes) -> None:
    """Record what a cache of samples was made from."""
    write_json(cache.with_suffix(".json"), {"version": _DESCRIPTION_VERSION, "source": os.fsdecode(source)})


def entries() -> list[CacheEntry]:
    home = cache_home()
    named = {home / name: what for name, what in _OTHER_CACHES.items()}
    for path in (home / SAMPLES).glob("*.disk"):
        description = read_json(path.with_suffix(".json"))
        named[path] = f"samples of {description.get('source')}" if isinstance(description, dict) else "samples"
    named |= dict.fromkeys((home / SAMPLES).glob(".*.partial"), "samples, not yet complete")
    found = []
    for path, what in named.items():
        with contextlib.suppress(FileNotFoundError):  # there is none, or a run has just replaced it
            stats = [file.lstat() for file in (path.rglob("*") if path.is_dir() else [path]) if not file.is_dir()]
            if stats:
                found.append(CacheEntry(path, what, sum(s.st_size for s in stats), max(s.st_mtime for s in stats)))
    return sorted(found, key=lambda entry: -entry.bytes)


def remove(entry: CacheEntry) -> bool:
    """Returns False for a cache that is being filled. A run that has one open can still read it to the end."""
    path = entry.path
    with writing(path):
        if path.parent.name == SAMPLES:
            return _remove_samples(path)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return True


def remove_partial_files(folder: Path) -> None:
    """Remove the incomplete caches that killed runs left."""
    for path in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):
            _remove_samples(path)


def _remove_samples(path: Path) -> bool:
    cache = path.with_name(".".join(path.name.lstrip(".").split(".")[:2]))
    try:
        with FileLock(f"{cache}.lock", timeout=0):
            path.unlink(missing_ok=True)
            if path == cache:
                cache.with_suffix(".json").unlink(missing_ok=True)
    except Timeout:
        return False
    return True
