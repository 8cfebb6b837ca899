"""Send Python's own file functions through `CopyOnWrite`. pathlib, shutil and most libraries are built on them."""

import builtins
import contextlib
import io
import os
import posix
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.sandbox.builtin import replace_builtin
from trainperf.sandbox.copy_on_write import CopyOnWrite

_READING = ("stat", "access", "getxattr", "listxattr", "statvfs")
_CHANGING = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_CREATING = ("mkdir", "mkfifo", "mknod")


def redirect_file_functions(files: CopyOnWrite) -> None:
    real_open, to_read = builtins.open, files.to_read
    generation, untouched = files.generation, files.untouched

    def full(path: Any, dir_fd: int | None = None) -> str:
        if dir_fd is None:
            return path if type(path) is str else os.fsdecode(path)
        return os.path.join(files.path_of(posix.readlink(f"/proc/self/fd/{dir_fd}")), os.fsdecode(path))

    def redirect(name: str, place_of: Callable[..., str]) -> None:
        """For a function of `os` that takes one path first. `place_of` gets all its arguments."""
        original = getattr(os, name)

        def redirected(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
            if isinstance(path, int):
                return original(path, *args, **kwargs)
            try:
                return original(place_of(full(path, dir_fd), *args, **kwargs), *args, **kwargs)
            except OSError as error:
                error.filename = os.fspath(path)
                raise

        replace_builtin(os, name, redirected)

    def place_for_flags(path: str, flags: int, *_: Any, **__: Any) -> str:
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return files.to_create(path)
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
            return files.to_write(path, not flags & os.O_TRUNC, not flags & os.O_NOFOLLOW)
        return to_read(path, not flags & os.O_NOFOLLOW)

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
        # The first step of `to_read`, spelt out like the arguments: one more call costs a small file 2% of its time.
        if mode in ("rb", "r") and type(file) is str and files.seen == generation[0]:
            folder, slash, _ = file.rpartition("/")
            if (folder or slash) in untouched:
                return real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
        try:
            if opener or isinstance(file, int):  # an opener goes through `os.open`
                place = file
            elif "r" in mode and "+" not in mode:
                place = to_read(full(file))
            else:
                place = files.to_create(full(file)) if "x" in mode else files.to_write(full(file), "w" not in mode)
            return real_open(place, mode, buffering, encoding, errors, newline, closefd, opener)
        except OSError as error:
            if not isinstance(file, int):
                error.filename = os.fspath(file)
            raise

    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        files.rename(full(src, src_dir_fd), full(dst, dst_dir_fd))

    def link(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: Any) -> None:
        files.link(full(src, src_dir_fd), full(dst, dst_dir_fd))

    def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, files.to_create(full(dst, dir_fd)))

    def readlink(path: Any, *, dir_fd: int | None = None) -> Any:
        place = to_read(full(path, dir_fd), False)
        return posix.readlink(os.fsencode(place)) if isinstance(path, bytes) else posix.readlink(place)

    def chdir(path: Any) -> None:
        posix.chdir(path if isinstance(path, int) else to_read(full(path)))
        files.forget()

    def scandir(path: Any = None) -> Any:
        folder = full(".", path) if isinstance(path, int) else full("." if path is None else path)
        resolved = files.find(folder)[0]
        if not isinstance(path, int) and files.is_untouched(folder):
            return posix.scandir(path)
        spelled = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        names = [os.fsencode(name) if isinstance(spelled, bytes) else name for name in files.entries(folder)]
        return _Listing([_DirEntry(name, os.path.join(spelled, name), resolved) for name in names])  # type: ignore[arg-type]

    def listdir(path: Any = None) -> list[Any]:
        with scandir(path) as entries:
            return [entry.name for entry in entries]

    for name in _READING:
        redirect(name, lambda path, *_, follow_symlinks=True, **__: to_read(path, follow_symlinks))
    for name in _CHANGING:
        redirect(name, lambda path, *_, follow_symlinks=True, **__: files.to_write(path, True, follow_symlinks))
    for name in _CREATING:
        redirect(name, lambda path, *_, **__: files.to_create(path))
    redirect("lstat", lambda path: to_read(path, False))
    redirect("open", place_for_flags)
    replacements: dict[str, Callable[..., Any]] = {
        "unlink": lambda path, *, dir_fd=None: files.remove(full(path, dir_fd), is_folder=False),
        "remove": lambda path, *, dir_fd=None: files.remove(full(path, dir_fd), is_folder=False),
        "rmdir": lambda path, *, dir_fd=None: files.remove(full(path, dir_fd), is_folder=True),
        "rename": rename,
        "replace": lambda src, dst, **dir_fds: rename(src, dst, **dir_fds),
        "link": link,
        "symlink": symlink,
        "readlink": readlink,
        "chdir": chdir,
        "getcwd": lambda: files.path_of(posix.getcwd()),
        "getcwdb": lambda: os.fsencode(os.getcwd()),
        "scandir": scandir,
        "listdir": listdir,
    }
    for name, replacement in replacements.items():
        replace_builtin(os, name, replacement)
    replace_builtin(builtins, "open", open_file)
    _redirect_imports(files)

    @wrap(None, subprocess.Popen, "__init__")
    def start_program(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | ({"cwd": to_read(full(kwargs["cwd"]))} if kwargs.get("cwd") else {}))


def _redirect_imports(files: CopyOnWrite) -> None:
    """Scripts generate modules, or download them. The import system bypasses `os` and `open`."""
    open_code = io.open_code
    replace_builtin(io, "open_code", lambda path: open_code(files.to_read(path)))
    # It lists a folder again when that folder's time changes.
    replacements = {"_os": os, "_io": io, "_path_stat": lambda path: posix.stat(files.to_read(path, real_folder=False))}
    vars(sys.modules["_frozen_importlib_external"]).update(replacements)


class _DirEntry:
    """An `os.DirEntry` of a folder that the trial has changed."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path, self._absolute = name, path, os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager["_Listing"], Iterator[_DirEntry]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __exit__(self, *_: Any) -> None: ...

    def close(self) -> None: ...
