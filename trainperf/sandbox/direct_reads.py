"""Take a dataset's folder out from under the overlay, through which reading a small file takes 40 to 80% longer.

A folder from which Python keeps opening files, and which the trial has not changed, is covered by a read-only mount of
the real one. Anything that may write there takes those mounts away first.
"""

import builtins
import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import stat
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.sandbox import overlay
from trainperf.sandbox.builtin import replace_builtin
from trainperf.sandbox.state import KERNEL_FOLDERS, Sandbox, is_within

# One `open` in this many is looked at. A prime, so that the images and the masks of a dataset both turn up.
_SAMPLING_PERIOD = 127
# A dataset's folder has at least this many entries, and they are all files or all folders.
_MIN_ENTRIES = 16
_CHANGING = ("open", "mkdir", "rmdir", "unlink", "remove", "symlink", "chmod", "utime", "truncate")
# What a write may fail with until `to_write` has been called.
_CURABLE = (errno.EROFS, errno.EBUSY, errno.EXDEV, errno.EOVERFLOW, errno.EACCES)


class DirectReads:
    def __init__(self, sandbox: Sandbox) -> None:
        self.use(sandbox)

    def use(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        # A link to each folder that is read directly. All processes of a trial share their mounts.
        self._registry = os.path.join(sandbox.layers[0], "direct")
        os.makedirs(self._registry, exist_ok=True)
        self._datasets: dict[str, str | None] = {}
        self._sightings: Counter[str] = Counter()

    def to_read(self, path: str) -> str:
        return path

    def to_write(self, path: str, keep_content: bool = True) -> str:
        self.stop()
        with contextlib.suppress(OSError):  # the write will say what is wrong
            overlay.open_the_way_to(path, self._sandbox)
        return path

    def notice(self, file: Any) -> None:
        with contextlib.suppress(OSError, TypeError):  # `open` will say what is wrong with it
            folder = os.path.dirname(os.fsdecode(file)) or "."
            if os.statvfs(folder).f_flag & os.ST_RDONLY:
                return
            if folder not in self._datasets:
                self._datasets[folder] = self._dataset_around(os.path.realpath(folder))
            if dataset := self._datasets[folder]:
                self._sightings[dataset] += 1
                with self._alone():
                    if self._sightings[dataset] % 2 == 0 and self._is_unchanged(dataset):
                        overlay.expose(dataset, writable=False)
                        os.symlink(dataset, os.path.join(self._registry, os.urandom(8).hex()))

    def stop(self) -> None:
        """Put every folder back under the overlay."""
        with self._alone():
            for link in list(os.scandir(self._registry)):
                with contextlib.suppress(OSError):  # it went with the mount around it
                    overlay.unmount(os.readlink(link))
                os.unlink(link)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Loader workers often begin to write at once, and none may try again before the mounts are gone."""
        registry = os.open(self._registry, os.O_RDONLY)
        try:
            fcntl.flock(registry, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(registry, fcntl.LOCK_UN)  # another thread may have forked meanwhile
            os.close(registry)

    def _dataset_around(self, folder: str) -> str | None:
        """A folder of class folders, or else the folder of the samples itself."""
        for candidate in (os.path.dirname(folder), folder):
            if self._is_unchanged(candidate):
                with os.scandir(candidate) as entries:
                    kinds = [entry.is_dir() for entry in itertools.islice(entries, 4 * _MIN_ENTRIES)]
                if len(kinds) >= _MIN_ENTRIES and len(set(kinds)) == 1:
                    return candidate
        return None

    def _is_unchanged(self, folder: str) -> bool:
        """A write anywhere below a folder gives it a copy in a layer, which has a time of its own."""
        in_use = (os.getcwd(), *self._sandbox.writable)
        if any(is_within(path, folder) for path in in_use) or is_within(folder, (*in_use[1:], *KERNEL_FOLDERS)):
            return False
        real = overlay.REAL + folder
        return os.path.isdir(real) and os.stat(real).st_ctime_ns == os.stat(folder).st_ctime_ns


def watch_file_functions(reads: DirectReads) -> None:
    is_sampled = itertools.cycle([False] * (_SAMPLING_PERIOD - 1) + [True]).__next__
    real_open = builtins.open
    open_again = _retrying(reads, real_open)

    # The arguments are spelled out: packing them costs a small file 2% of its time.
    def open_file(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        if is_sampled():
            reads.notice(file)
        try:
            return real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
        except OSError as error:
            if error.errno not in _CURABLE:
                raise
        return open_again(file, mode, buffering, encoding, errors, newline, closefd, opener)

    def stop_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reads.stop()
        return original(*args, **kwargs)

    def prepare_first(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        reads.to_write("." if isinstance(path, int) else os.path.join(os.fsdecode(path), "any file"))
        return original(path, *args, **kwargs)

    replace_builtin(builtins, "open", open_file)
    for name in _CHANGING:
        replace_builtin(os, name, _retrying(reads, getattr(os, name)))
    for name in ("rename", "replace", "link"):
        replace_builtin(os, name, _or_copying(_retrying(reads, getattr(os, name)), keeps_source=name == "link"))
    # These ask whether a folder can be written, or start a writer that we cannot see.
    for owner, name in ((os, "access"), (os, "system"), (subprocess.Popen, "__init__")):
        wrap(None, owner, name)(stop_first)
    # These hold on to the mount that they find.
    for owner, name in ((os, "chdir"), (shutil, "rmtree")):
        wrap(None, owner, name)(prepare_first)


def _retrying(reads: DirectReads, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except OSError as error:
            if error.errno not in _CURABLE:
                raise
            paths = [path for path in (error.filename, error.filename2) if isinstance(path, str | bytes | os.PathLike)]
        for path in paths or ["."]:
            reads.to_write(os.fsdecode(path))
        return original(*args, **kwargs)

    return call


def _or_copying(original: Callable[..., None], keeps_source: bool) -> Callable[..., None]:
    """Each overlay is a file system of its own, and a real folder cannot be renamed even within one."""

    def call(src: Any, dst: Any, **options: Any) -> None:
        try:
            return original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options.get("src_dir_fd") or options.get("dst_dir_fd"):
                raise
        source, target = os.fsdecode(src), os.fsdecode(dst)
        is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
        # The target may be in a cache, where half a copy would outlive the trial.
        with tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(target.rstrip("/")) or ".") as beside:
            if is_folder:
                shutil.copytree(source, f"{beside}/copy", symlinks=True)
            else:
                shutil.copy2(source, f"{beside}/copy", follow_symlinks=False)
            original(f"{beside}/copy", target, **options)
        if not keeps_source:
            (shutil.rmtree if is_folder else os.unlink)(source)

    return call
