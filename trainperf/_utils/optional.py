"""The libraries that the worker side uses besides torch, and that a user's environment may lack.

trainperf may be installed apart from the command that it drives. Only the `trainperf` package then enters the
command's processes, where `import x` must give the user's code just what it gives without trainperf.

- A small helper, such as psutil, is then loaded from trainperf's own environment, and kept out of `sys.modules`.
- NumPy, Pillow and torchvision are never borrowed: torch and the script would see them. A stand-in takes their place.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from trainperf.errors import Unsupported

if TYPE_CHECKING:
    import numpy as np
    import PIL
    import platformdirs
    import psutil
    import pynvml
    from PIL import ExifTags, Image, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin
    from torchvision import tv_tensors
    from torchvision.transforms import functional as vision

    __all__ = ["PIL", "ExifTags", "Image", "ImageFile", "ImageOps", "JpegImagePlugin", "PngImagePlugin", "np"]
    __all__ += ["platformdirs", "psutil", "pynvml", "tv_tensors", "vision"]

# Pure Python, or built for every version of it.
_HELPERS = ("cloudpickle", "platformdirs", "psutil", "pynvml")
_PILLOW = ("ExifTags", "Image", "ImageFile", "ImageOps", "JpegImagePlugin", "PngImagePlugin")
_LIBRARIES = {"np": "numpy", "tv_tensors": "torchvision.tv_tensors", "vision": "torchvision.transforms.functional"}
_LIBRARIES |= {"PIL": "PIL"} | {name: f"PIL.{name}" for name in _PILLOW}
_VARIABLE = "TRAINPERF_HELPERS"


class Missing(type):
    """Stands for a library that is not there, and for each name in it.

    It is false, nothing is an instance of it, and calling it makes the setting that needs it step aside.
    """

    _reason: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        setattr(cls, name, member := Missing(name, (), {"_reason": cls._reason}))
        return member

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(cls._reason)

    def __bool__(cls) -> bool:
        return False


def lend_helpers() -> dict[str, str]:
    """The environment variable that tells a command's processes where this one has its helpers."""
    specs = filter(None, map(importlib.util.find_spec, _HELPERS))
    places = {spec.name: (spec.submodule_search_locations or [str(spec.origin)])[0] for spec in specs}
    return {_VARIABLE: json.dumps(_lent() | {name: os.path.dirname(place) for name, place in places.items()})}


@contextlib.contextmanager
def borrowed(name: str) -> Iterator[Any]:
    """The user's own copy of a helper, or else trainperf's, which can be imported only within the block."""
    if sys.modules.get(name) or name not in _lent() or importlib.util.find_spec(name):
        yield importlib.import_module(name)
        return
    spec = PathFinder.find_spec(name, [_lent()[name]])
    if not (spec and spec.loader):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    try:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if name == "psutil":  # at each call, it would look for itself in `sys.modules`
            module._psplatform.get_procfs_path = lambda: "/proc"
        yield module
    finally:
        for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[loaded]


def _lent() -> dict[str, str]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))


@functools.cache
def _load(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        with borrowed(module) as library:
            return library
    except Exception as error:  # a torchvision that was built for another torch raises RuntimeError
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        problem = "is not installed" if is_absent else "cannot be imported"
        return Missing(module, (), {"_reason": f"{'Pillow' if package == 'PIL' else package} {problem}"})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LIBRARIES and name not in _HELPERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load(_LIBRARIES.get(name, name))
