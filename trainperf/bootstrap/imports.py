"""Patch a library once the user's code has imported it, without importing it any earlier."""

import atexit
import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]

_LARGE = ("torch", "torchvision", "lightning", "pytorch_lightning", "transformers", "timm")
_waiting: dict[str, list[Patch]] = {}
_importing: set[str] = set()
_pauses_gc = False


def when_imported(name: str, patch: Patch) -> None:
    # A patch for torch may ask for Lightning, in the middle of the import of Lightning that has brought torch in.
    if sys.modules.get(name) and name not in _importing:
        patch(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _waiting.setdefault(name, []).append(patch)


def when_lightning_is_imported(patch: Patch) -> None:
    """`patch` gets `lightning.pytorch` or `pytorch_lightning`, which are two copies of the same code."""
    # A project may have a module of its own by that name.
    when_imported("lightning", lambda lightning: patch(lightning.pytorch) if hasattr(lightning, "pytorch") else None)
    # The name may also be an alias of the first.
    when_imported("pytorch_lightning", lambda package: patch(package) if hasattr(package, "Trainer") else None)


def pause_gc_in_large_imports() -> None:
    """They make a million objects and next to no garbage, and each full collection would walk all of them again."""
    global _pauses_gc
    _pauses_gc = True
    for name in _LARGE:
        when_imported(name, lambda _: None)


@contextlib.contextmanager
def _gc_paused(name: str) -> Iterator[None]:
    if not (_pauses_gc and name in _LARGE and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # A file of the script's may be among the frozen objects, and must still be closed at the exit.
        atexit.unregister(gc.unfreeze)
        atexit.register(gc.unfreeze)


def import_or_exit(name: str) -> Any:
    """One of trainperf's modules. It exits if that fails, because a script might catch an ImportError and go on."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # a later torch may lack a name that we use
        sys.exit(f"trainperf cannot be imported by {sys.executable}: {error}.")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader
        self._spec.loader = module.__loader__ = self._loader
        _importing.add(self._spec.name)
        try:
            with _gc_paused(self._spec.name):
                self._loader.exec_module(module)
        finally:
            _importing.discard(self._spec.name)
        for patch in _waiting.pop(self._spec.name, []):
            patch(module)


_FINDER = _Finder()
