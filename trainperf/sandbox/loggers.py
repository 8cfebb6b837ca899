"""Loggers of any class that write nothing, from their construction on."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any, ClassVar

_FOLDER_NAMES = re.compile(r"(?!add_|set_|upload_).*(dir|directory|folder|dirpath)")
_TEXT_NAMES = re.compile(r"((run|experiment|project)_)?(id|name)|project|entity|url")
# Lightning's loggers that number their versions. The others have a run's id there.
_NUMBERED = ("TensorBoardLogger", "CSVLogger")


class Sink:
    """Takes any call, item or attribute. Where a name asks for a folder or an id, it gives one."""

    # All loggers' folders are below this one.
    root: ClassVar[str] = ""

    def __init__(self, name: str = "") -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Sink")):
            raise AttributeError(name)
        return Sink(name) if name.startswith("get_") else _stand_in(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _stand_in(self.__name.removeprefix("get_")) if self.__name.startswith("get_") else Sink()

    def __getitem__(self, key: Any) -> "Sink":
        return Sink()

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *_: Any) -> None: ...

    def __str__(self) -> str:
        return "trial"

    def __fspath__(self) -> str:
        return os.path.join(_folder(), self.__name or "trial")


class _LoggerDir(str):
    """A logger of the project's own may keep its folder as a `str` or as a `Path`, so this takes `/` too."""

    def __truediv__(self, other: Any) -> Any:
        import pathlib

        return pathlib.Path(self, other)


def _folder(*parts: str) -> str:
    # A logger's name may be any path, and must not lead out of the root.
    below = [word for part in parts for word in part.split(os.sep) if word != os.pardir]
    path = os.path.normpath(os.path.join(Sink.root, *below))
    os.makedirs(path, exist_ok=True)
    return path


def _stand_in(name: str) -> Any:
    if _FOLDER_NAMES.fullmatch(name):
        return _LoggerDir(_folder())
    return "trial" if _TEXT_NAMES.fullmatch(name) else Sink(name)


class Muted:
    """Goes in front of a logger's class. None of that class's code runs, since even `__init__` may open a run."""

    muted_class: ClassVar[type]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _arguments(type(self).muted_class, args, kwargs)
        lineage = {base.__name__ for base in type(self).__mro__}
        name = given.get("project") or "lightning_logs" if "WandbLogger" in lineage else given.get("name")
        version = given.get("id") if given.get("version") is None else given["version"]
        # Plain arguments read back as attributes. Text does not, as it could be one of the project's paths.
        plain = {key: value for key, value in given.items() if isinstance(value, int | float)}
        vars(self).update({key: plain[key] for key in plain if not callable(getattr(type(self), key, None))})
        vars(self).update(name=str(name or ""), version=version, project_log_dir=None, experiment=Sink())
        if version is None:
            vars(self)["version"] = 0 if lineage.intersection(_NUMBERED) else "trial"
        elif given.get("save_dir") is not None:
            vars(self)["project_log_dir"] = os.path.join(given["save_dir"], self.name, _version_folder(version))
        for base in lineage.intersection(ON_CONSTRUCTION):
            ON_CONSTRUCTION[base](self, given)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        attributes = object.__getattribute__(self, "__dict__")
        if name in attributes:
            return attributes[name]
        if name in ("save_dir", "root_dir", "log_dir"):
            parts = (self.name, _version_folder(self.version))
            return _folder(*parts[: ("save_dir", "root_dir", "log_dir").index(name)])
        if name == "group_separator":
            return "/"
        declared = inspect.getattr_static(type(self), name, None)
        if isinstance(declared, str | int | float):
            return declared
        return Sink(name) if inspect.isfunction(declared) else _stand_in(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __getitem__(self, key: Any) -> Sink:
        return Sink()

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __enter__(self) -> "Muted":
        return self

    def __exit__(self, *_: Any) -> None: ...

    def __del__(self) -> None: ...

    def __deepcopy__(self, memo: Any) -> "Muted":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Sink, ()

    def __setstate__(self, state: Any) -> None:
        """For a logger that was pickled before it could be muted."""
        Muted.__init__(self)


# By class name: what else constructing such a logger would have set up, given the logger and its arguments.
ON_CONSTRUCTION: dict[str, Any] = {}


_exceptions: list[None] = []


@contextlib.contextmanager
def unmuted() -> Iterator[None]:
    """What is constructed meanwhile is real, and stays so."""
    _exceptions.append(None)
    try:
        yield
    finally:
        _exceptions.pop()


def mute_class(base: type) -> None:
    """From now on, `base` and its subclasses construct muted objects, for which `isinstance` still holds."""

    def construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(cls if Muted in cls.__mro__ or _exceptions else _muted(cls))

    base.__new__ = staticmethod(construct)  # type: ignore[assignment]


@functools.cache
def _muted(cls: type) -> type:
    members = {"muted_class": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (Muted, cls), members)


def _arguments(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):  # no signature, or arguments that do not fit it
        bound = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments | kwargs
    return kwargs


def _version_folder(version: Any) -> str:
    return version if isinstance(version, str) else f"version_{version}"
