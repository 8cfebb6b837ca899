"""Notice a script that asks for its rank before `fit`. Ranks that were forked from it would all have been told 0."""

import sys
from typing import Any

from trainperf._utils.patch import wrap

_VARIABLES = ("RANK", "LOCAL_RANK")
_LIBRARY_PATHS = ("site-packages", "dist-packages")
# The files of the project's own that have asked.
readers: set[str] = set()


def watch_environment(environment: Any) -> None:
    @wrap(None, type(environment), "__getitem__")
    def read(original: Any, mapping: Any, name: Any) -> Any:
        if isinstance(name, str) and name in _VARIABLES:
            _note_reader()
        return original(mapping, name)


def watch_trainers(package: Any) -> None:
    def watched(attribute: property) -> property:
        def read(trainer: Any) -> Any:
            if trainer.state.fn is None:
                _note_reader()
            return attribute.__get__(trainer)

        return property(read)

    for name in ("global_rank", "local_rank"):
        setattr(package.Trainer, name, watched(getattr(package.Trainer, name)))


def _note_reader() -> None:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, wrap.__module__, "os", "collections.abc"):
        frame = frame.f_back
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
    if not module.startswith("trainperf.") and not any(part in file for part in _LIBRARY_PATHS):
        readers.add(file)
