"""Send what would write, replace, link or delete one of the project's checkpoints through the overlay."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

from trainperf.bootstrap.imports import around, when_imported, when_lightning_is_imported
from trainperf.sandbox.file_operations import (
    divert_file_operations,
    is_path,
    overlay,
    really,
    to_read,
    to_write,
)
from trainperf.sandbox.overlay import full_path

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


def divert_checkpoints() -> None:
    divert_file_operations()
    for table, place in ((_SAVERS, _place_to_save), (_WRITERS, to_write), (_LOADERS, _place_to_load)):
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


def _place_to_save(path: Any, always: bool = False) -> Any:
    full = full_path(path)
    if overlay.is_strict_about(full) or (always and not overlay.is_free(full)):
        return overlay.to_write(full)
    return to_write(path)


def _place_to_load(path: Any) -> Any:
    """A folder that was saved whole is read whole, although the project has one of that name too."""
    shadow = overlay.shadow(full_path(path))
    if os.path.isdir(shadow) and any(entry.is_file() for entry in os.scandir(shadow)):
        return shadow
    return to_read(path)


def _redirected(function: Callable[..., Any], position: int, name: str, place: Callable[[Any], Any]) -> Any:
    def move(path: Any) -> Any:
        with really():
            return place(path) if is_path(path) else path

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
    classes: set[Any] = {value for value in vars(module).values() if inspect.isclass(value)}
    for cls in classes:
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
