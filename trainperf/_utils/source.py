"""Tell the user's code from that of libraries, and find the globals that it uses."""

import os
import sys
import types
from collections.abc import Iterator
from typing import Any

# These packages keep no training state, such as a generator, in their module globals.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "numpy", "scipy", "pandas", "pyarrow", "sklearn", "PIL", "cv2"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "transformers", "timm", "datasets"),
    *("einops", "pydantic", "trainperf"),
}
_OWN_FOLDERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__), "<frozen")


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_installed(filename: str) -> bool:
    """Whether a file of code is a library's, ours or Python's own."""
    return "-packages" in filename or filename.startswith(_OWN_FOLDERS)


def globals_used(function: types.FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The namespace and name of each global that a function uses, also as `module.name` or after a local import."""
    if is_library(function.__globals__.get("__name__")):
        return []
    names = list(dict.fromkeys(names_used(function.__code__)))
    tables: list[dict[str, Any]] = [function.__globals__, sys.modules]
    used = []
    for table in tables:
        for name in filter(table.__contains__, names):
            if _leaves_installed_package(function, table[name]):
                continue
            if not issubclass(type(table[name]), types.ModuleType):
                used.append((table, name))
                continue
            inner = vars(table[name])
            if not is_library(inner.get("__name__")) and not any(inner is known for known in tables):
                tables.append(inner)
    return used


def _leaves_installed_package(function: types.FunctionType, value: Any) -> bool:
    """Following references from one installed package into the next would soon cover everything that is imported."""
    if "-packages" not in function.__code__.co_filename:
        return False
    if type(value) is types.ModuleType:
        home = value.__name__
    elif issubclass(type(value), type | types.FunctionType):
        home = value.__module__
    else:
        return False
    return str(home).partition(".")[0] != str(function.__module__).partition(".")[0]


def names_used(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, nested functions included."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_used(constant)
