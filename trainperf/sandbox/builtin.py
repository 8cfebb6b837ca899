"""Replace one of Python's built-in file functions so that no program can tell."""

import builtins
import functools
import io
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _Builtin(staticmethod):
    """Unlike a plain function it does not turn into a method where a class holds it, and it is as fast to call."""

    def __get__(self, *_: Any) -> "_Builtin":
        return self

    def __reduce__(self) -> str:
        return self.__name__


def replace_builtin(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    original = getattr(module, name)
    replacement = _Builtin(functools.wraps(original)(function))
    replacement.__module__ = module.__name__  # pickle finds it by this
    for holder in (builtins, io) if name == "open" and module is builtins else (module,):
        setattr(holder, name, replacement)
    for functions in _ABILITIES:
        if original in functions:
            functions.add(replacement)
