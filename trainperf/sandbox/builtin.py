"""Replace one of Python's built-in file functions so that no program can tell."""

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_replacements: dict[Any, Any] = {}


class _Builtin(staticmethod):
    """Unlike a plain function it does not turn into a method where a class holds it, and it is as fast to call."""

    def __get__(self, *_: Any) -> "_Builtin":
        return self

    def __reduce__(self) -> str:
        return self.__name__


def replace_builtin(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    original = getattr(module, name)
    replacement = _replacements[original] = _Builtin(functools.wraps(original)(function))
    replacement.__module__ = module.__name__  # pickle finds it by this
    for holder in (builtins, io) if name == "open" and module is builtins else (module,):
        setattr(holder, name, replacement)
    for functions in _ABILITIES:
        if original in functions:
            functions.add(replacement)


def update_loaded_modules() -> None:
    """Some hold on to an original: `bz2` as a global, `glob` in a class, and `tempfile` as an argument's default."""
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "_io") and type(module) is ModuleType:
            _update(module)
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    _update(value)


def _update(holder: Any) -> None:
    for name, value in list(vars(holder).items()):
        value = value.__func__ if type(value) is staticmethod else value
        if type(value) is FunctionType and value.__defaults__:
            value.__defaults__ = tuple(map(_replaced, value.__defaults__))
        elif _replaced(value) is not value:
            setattr(holder, name, _replaced(value))


def _replaced(value: Any) -> Any:
    return _replacements.get(value, value) if type(value) is BuiltinFunctionType else value
