"""Put the overlay behind Python's own file operations."""

import builtins
import contextlib
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainperf.sandbox.overlay import Overlay, full_path

overlay = Overlay(root="")
_thread = threading.local()


def divert_file_operations() -> None:
    builtins.open = io.open = _Diverted(io.open, _open)
    shutil.rmtree = _Diverted(shutil.rmtree, _remove_tree)  # type: ignore[assignment]
    handlers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("stat", "lstat", "readlink", "chmod", "utime", "listxattr", "access"), _read),
        **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
        **dict.fromkeys(("rename", "replace"), _rename),
        "open": _open_descriptor,
        "mkdir": _make_folder,
        "symlink": _symlink,
        "link": _link,
        "listdir": _list_names,
        "scandir": _list_entries,
    }
    for name, handler in handlers.items():
        original = getattr(os, name)
        setattr(os, name, _Diverted(original, handler))
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in abilities:
                abilities.add(getattr(os, name))


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Within it, this thread sees the file system as it is."""
    before, _thread.really = getattr(_thread, "really", False), True
    try:
        yield
    finally:
        _thread.really = before


class _Diverted:
    """Stands for a built-in function. A Python function would turn into a method where a class holds it."""

    def __init__(self, original: Callable[..., Any], handler: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._handler = original, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "really", False) or not args or not is_path(args[0]) or _is_relative_to_fd(kwargs):
            return self._original(*args, **kwargs)
        _thread.really = True
        try:
            return self._handler(self._original, *args, **kwargs)
        finally:
            _thread.really = False

    def __reduce__(self) -> Any:
        name = self._original.__name__
        home = next(module for module in (builtins, os, shutil) if getattr(module, name, None) is self)
        return _attribute, (home.__name__, name)


def _attribute(module: str, name: str) -> Any:
    return getattr(__import__(module), name)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _is_relative_to_fd(kwargs: dict[str, Any]) -> bool:
    return any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd"))


def to_read(path: Any) -> Any:
    if overlay.is_untouched():
        return path
    full = full_path(path)
    current = overlay.to_read(full)
    return path if current == full else current


def to_write(path: Any, keep_content: bool = False) -> Any:
    full = full_path(path)
    return overlay.to_write(full, keep_content) if overlay.guards(full) else path


def _read(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(to_read(path), *args, **kwargs)


def _open(original: Any, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener"):  # it may make a file of another name, as tempfile does, through `os.open`
        _thread.really = False
        return original(path, mode, *args, **kwargs)
    writes = not set(mode).isdisjoint("wxa+")
    return original(to_write(path, "w" not in mode) if writes else to_read(path), mode, *args, **kwargs)


def _open_descriptor(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not flags & os.O_DIRECTORY
    return original(to_write(path, not flags & os.O_TRUNC) if writes else to_read(path), flags, *args, **kwargs)


def _make_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    original(to_read(path) if os.path.lexists(to_read(path)) else to_write(path), *args, **kwargs)


def _remove(original: Any, path: Any, **kwargs: Any) -> None:
    if overlay.guards(full := full_path(path)):
        os.lstat(overlay.to_read(full))  # raises if there is none
        overlay.remove(full)
    else:
        original(path, **kwargs)


def _remove_tree(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    guarded = overlay.guards_any_in(full := full_path(path))
    if not guarded:
        original(path, *args, **kwargs)
    if guarded or os.path.lexists(overlay.shadow(full)):
        overlay.remove(full)


def _rename(original: Any, source: Any, dst: Any, **kwargs: Any) -> None:
    old, new = full_path(source), full_path(dst)
    if old == new:
        return
    if overlay.guards_any_in(old):
        if overlay.is_free(new):
            shutil.copyfile(overlay.to_read(old), new)
        else:
            overlay.copy(old, new)
        overlay.remove(old)
    elif overlay.guards(new):
        shutil.move(old, overlay.to_write(new))
    else:
        original(source, dst, **kwargs)


def _symlink(original: Any, target: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    link = full_path(dst)
    leads_to = full_path(os.path.join(os.path.dirname(link), target))
    if overlay.guards(link) or (overlay.to_read(leads_to) != leads_to and not overlay.is_free(link)):
        target, dst = overlay.to_read(leads_to), overlay.to_write(link)
    original(target, dst, *args, **kwargs)


def _link(original: Any, source: Any, dst: Any, **kwargs: Any) -> None:
    if overlay.guards(full_path(dst)):
        overlay.copy(full_path(source), full_path(dst))
    else:
        original(to_read(source), dst, **kwargs)


class _Listing:
    """What `os.scandir` returns: an iterator and a context manager."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: Any) -> None: ...

    def close(self) -> None: ...


def _list_entries(original: Any, path: Any) -> Any:
    if overlay.is_untouched():
        return original(path)
    folder = os.path.realpath(path)
    changed = os.path.isdir(overlay.shadow(folder)) or folder in map(os.path.dirname, overlay.removed)
    return _Listing(overlay.entries(folder)) if changed else original(to_read(path))


def _list_names(original: Any, path: Any) -> list[str]:
    with _list_entries(os.scandir, path) as entries:
        return [entry.name for entry in entries]
