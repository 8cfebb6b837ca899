"""Send what would write, replace, link or delete one of the project's checkpoints through an `Overlay`."""

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainperf.hook.imports import around, when_imported, when_lightning_is_imported
from trainperf.worker.harmless.overlay import Overlay, full_path

overlay = Overlay(root="")

# Functions that write and read from native code, with the position and name of their path.
_SAVERS = {
    "torch": {"save": (1, "f")},
    "torch.jit": {"save": (1, "f")},
    "safetensors.torch": {"save_file": (1, "filename")},
}
# These save no checkpoints, but a callback may point them at a folder that exists only in the overlay.
_WRITERS = {"soundfile": {"write": (0, "file")}, "torchaudio": {"save": (0, "uri")}}
_LOADERS = {
    "torch": {"load": (0, "f")},
    "torch.jit": {"load": (0, "f")},
    "safetensors.torch": {"load_file": (0, "filename")},
}
# Modules with classes that have `save_pretrained` and `from_pretrained`.
_PRETRAINED = (
    "transformers.modeling_utils",
    "transformers.configuration_utils",
    "transformers.tokenization_utils_base",
    "transformers.processing_utils",
    "transformers.image_processing_base",
    "transformers.feature_extraction_utils",
    "peft.peft_model",
    "diffusers.models.modeling_utils",
    "diffusers.pipelines.pipeline_utils",
    "huggingface_hub.hub_mixin",
)
_thread = threading.local()


def divert_checkpoints() -> None:
    builtins.open = io.open = _Diverted(io.open, _open)  # type: ignore[assignment]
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
    for table, place in ((_SAVERS, _place_to_save), (_WRITERS, _to_write), (_LOADERS, _place_to_load)):
        for module, functions in table.items():
            when_imported(module, functools.partial(_redirect_all, functions=functions, place=place))
    for module in _PRETRAINED:
        when_imported(module, _redirect_pretrained)
    when_lightning_is_imported(_redirect_lightning)


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    before, overlay.strict = overlay.strict, True
    try:
        yield
    finally:
        overlay.strict = before


def guard_folders_of(trainer: Any) -> None:
    """Asked anew each time, because a ModelCheckpoint settles its folder only in `setup`."""

    def folders() -> list[str]:
        paths = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
        return [os.path.realpath(path) for path in paths if path]

    overlay.guarded = folders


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
        if getattr(_thread, "really", False) or not args or not _is_path(args[0]) or _is_relative_to_fd(kwargs):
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


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _is_relative_to_fd(kwargs: dict[str, Any]) -> bool:
    return any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd"))


def _to_read(path: Any) -> Any:
    if overlay.is_untouched():
        return path
    full = full_path(path)
    current = overlay.to_read(full)
    return path if current == full else current


def _to_write(path: Any, keep_content: bool = False) -> Any:
    full = full_path(path)
    return overlay.to_write(full, keep_content) if overlay.guards(full) else path


def _read(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_to_read(path), *args, **kwargs)


def _open(original: Any, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener"):  # it may make a file of another name, as tempfile does, through `os.open`
        _thread.really = False
        return original(path, mode, *args, **kwargs)
    writes = not set(mode).isdisjoint("wxa+")
    return original(_to_write(path, "w" not in mode) if writes else _to_read(path), mode, *args, **kwargs)


def _open_descriptor(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not flags & os.O_DIRECTORY
    return original(_to_write(path, not flags & os.O_TRUNC) if writes else _to_read(path), flags, *args, **kwargs)


def _make_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    original(_to_read(path) if os.path.lexists(_to_read(path)) else _to_write(path), *args, **kwargs)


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
        original(_to_read(source), dst, **kwargs)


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
    return _Listing(overlay.entries(folder)) if changed else original(_to_read(path))


def _list_names(original: Any, path: Any) -> list[str]:
    with _list_entries(os.scandir, path) as entries:
        return [entry.name for entry in entries]


def _place_to_save(path: Any, always: bool = False) -> Any:
    full = full_path(path)
    if overlay.is_strict_about(full) or (always and not overlay.is_free(full)):
        return overlay.to_write(full)
    return _to_write(path)


def _place_to_load(path: Any) -> Any:
    """A folder that was saved whole is read whole, although the project has one of that name too."""
    shadow = overlay.shadow(full_path(path))
    if os.path.isdir(shadow) and any(entry.is_file() for entry in os.scandir(shadow)):
        return shadow
    return _to_read(path)


def _redirected(function: Callable[..., Any], position: int, name: str, place: Callable[[Any], Any]) -> Any:
    def move(path: Any) -> Any:
        with really():
            return place(path) if _is_path(path) else path

    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], move(args[position]), *args[position + 1 :])
        elif name in kwargs:
            kwargs[name] = move(kwargs[name])
        return function(*args, **kwargs)

    return redirected


def _redirect_all(module: Any, functions: dict[str, tuple[int, str]], place: Callable[[Any], Any]) -> None:
    for name, (position, keyword) in functions.items():
        if not hasattr(module, name):  # a module of the project's own that has a library's name
            continue
        replacement = _redirected(getattr(module, name), position, keyword, place)
        replacement.__module__ = module.__name__  # pickle finds a function by this
        setattr(module, name, replacement)


def _redirect_pretrained(module: Any) -> None:
    for cls in {value for value in vars(module).values() if inspect.isclass(value)}:
        if cls.__module__ != module.__name__:
            continue
        if save := vars(cls).get("save_pretrained"):
            cls.save_pretrained = _redirected(save, 1, "save_directory", _place_to_save)
        if isinstance(load := vars(cls).get("from_pretrained"), classmethod):
            keyword = "pretrained_model_name_or_path"
            cls.from_pretrained = classmethod(_redirected(load.__func__, 1, keyword, _place_to_load))


def _redirect_lightning(package: Any) -> None:
    """Lightning's checkpoints may be remote, and then never pass through `os`."""
    always = functools.partial(_place_to_save, always=True)
    package.Trainer.save_checkpoint = _redirected(package.Trainer.save_checkpoint, 1, "filepath", always)

    @around(package.strategies.Strategy, "remove_checkpoint")
    def remove(original: Any, strategy: Any, filepath: Any) -> None:
        with really():
            if overlay.is_free(full_path(filepath)):
                original(strategy, filepath)
            elif strategy.is_global_zero:
                overlay.remove(full_path(filepath))
