"""What a trial would publish stays here: pushes to the Hugging Face Hub are dropped, and fsspec writes to the layer."""

import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import when_imported
from trainperf.sandbox.loggers import Sink
from trainperf.sandbox.state import Sandbox

# These read the repository before they write to it, which fails where it was never created.
_PUSHERS = (
    "transformers.utils.hub",
    "diffusers.utils.hub_utils",
    "datasets.arrow_dataset",
    "datasets.dataset_dict",
    "datasets.iterable_dataset",
    "huggingface_hub.hub_mixin",
)
# The methods of the Hub's client that only read. Every other one is dropped.
_HUB_READING = ("get_", "list_", "fetch_", "inspect_", "search_", "read_", "parse_", "resolve_", "verify_", "download_")
_HUB_READING_ENDS = ("_info", "_exists", "_download", "whoami", "auth_check", "run_as_future")

_REMOTE_WRITING = ("pipe_file", "touch", "write_bytes", "write_text")
_REMOTE_READING = ("exists", "isfile", "isdir", "size", "cat", "cat_file", "get", "get_file", "modified")
_REMOTE_REMOVING = ("rm", "rm_file", "rmdir")


def hold_back_uploads() -> None:
    for module in _PUSHERS:
        when_imported(module, _drop_pushes)
    when_imported("huggingface_hub.hf_api", _drop_hub_writes)
    when_imported("fsspec.spec", _divert_file_systems)


def _drop_pushes(module: Any) -> None:
    for cls in [value for value in vars(module).values() if inspect.isclass(value) and "push_to_hub" in vars(value)]:
        wrap(None, cls, "push_to_hub")(_dropped)


def _drop_hub_writes(module: Any) -> None:
    for name, _ in inspect.getmembers(module.HfApi, inspect.isfunction):
        if not name.startswith(("_", *_HUB_READING)) and not name.endswith(_HUB_READING_ENDS):
            wrap(None, module.HfApi, name)(_dropped)
            if inspect.ismethod(alias := getattr(module, name, None)):  # as in `huggingface_hub.upload_file`
                setattr(module, name, getattr(alias.__self__, name))


def _dropped(original: Any, *args: Any, **kwargs: Any) -> Any:
    result: Any = Sink()
    result.repo_id = kwargs.get("repo_id") or next((word for word in args if isinstance(word, str)), "trial")
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _divert_file_systems(module: Any) -> None:
    @wrap(None, type(module.AbstractFileSystem), "__call__")
    def construct(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        filesystem = original(cls, *args, **kwargs)
        # An archive or a cache writes through another file system, or through `open`.
        attributes = vars(filesystem)
        is_wrapper = "fo" in attributes or isinstance(attributes.get("fs"), module.AbstractFileSystem)
        if not (getattr(cls, "local_file", False) or is_wrapper or "_trainperf_local" in attributes):
            filesystem._trainperf_local = _LocalCopy(filesystem)
        return filesystem


class _LocalCopy:
    """Takes a remote file system's writes, and serves them back. Remote files are still read, and never removed."""

    def __init__(self, remote: Any) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self._remote, self._local = remote, LocalFileSystem(auto_mkdir=True)
        handlers: dict[str, Callable[..., Any]] = {
            **{name: functools.partial(self._write, name) for name in _REMOTE_WRITING},
            **{name: functools.partial(self._read, name) for name in _REMOTE_READING},
            **dict.fromkeys(_REMOTE_REMOVING, self._remove),
            **dict.fromkeys(("mkdir", "makedirs", "mkdirs"), self._make_folder),
            **dict.fromkeys(("copy", "cp_file"), self._copy),
            **dict.fromkeys(("mv", "mv_file"), self._move),
            **dict.fromkeys(("put", "put_file"), self._put),
            "open": self._open,
            "pipe": self._pipe,
            "info": self._info,
            "ls": self._list,
        }
        for name, handler in handlers.items():
            if hasattr(remote, name):
                wrap(None, remote, name)(handler)
            if name != "ls" and inspect.iscoroutinefunction(getattr(remote, f"_{name}", None)):
                wrap(None, remote, f"_{name}")(_as_coroutine(handler))

    def _place(self, path: Any, to_read: bool = False) -> str:
        """Of a remote path: in the top layer, or for reading in whichever layer has it."""
        below = os.path.normpath(f"/{type(self._remote).__name__}/{self._remote._strip_protocol(path)}")
        places = [f"{layer}/remote{below}" for layer in Sandbox.current().layers]
        return next(filter(os.path.exists, places if to_read else ()), places[0])

    def _has(self, path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and os.path.exists(self._place(path, to_read=True))

    def _write(self, name: str, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._local, name)(self._place(path), *args, **kwargs)

    def _read(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not args or not self._has(args[0]):
            return original(*args, **kwargs)
        return getattr(self._local, name)(self._place(args[0], to_read=True), *args[1:], **kwargs)

    def _open(self, original: Any, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        is_reading = "r" in mode and "+" not in mode
        if is_reading and not self._has(path):
            return original(path, mode, *args, **kwargs)
        if not is_reading and "w" not in mode and self._remote.isfile(path):
            self._copy(None, path, path)
        text = {key: kwargs[key] for key in ("compression", "encoding", "errors", "newline") if key in kwargs}
        return self._local.open(self._place(path, to_read=is_reading), mode, **text)

    def _pipe(self, original: Any, path: Any, value: bytes | None = None, **_: Any) -> None:
        for name, content in path.items() if isinstance(path, dict) else [(path, value)]:
            self._local.pipe_file(self._place(name), content)

    def _put(self, original: Any, lpath: Any, rpath: Any, *_: Any, recursive: bool = False, **__: Any) -> None:
        targets = list(map(self._place, rpath)) if isinstance(rpath, list) else self._place(rpath)
        self._local.put(lpath, targets + "/" if str(rpath).endswith("/") else targets, recursive=recursive)  # type: ignore[operator]

    def _copy(self, original: Any, path1: Any, path2: Any, *_: Any, **__: Any) -> None:
        source, target = self._place(path1, to_read=True), self._place(path2)
        if not self._has(path1):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self._remote.get(path1, target, recursive=True)
        elif source != target:
            self._local.copy(source, target, recursive=True)

    def _move(self, original: Any, path1: Any, path2: Any, *_: Any, **__: Any) -> None:
        self._copy(None, path1, path2)
        self._remove(None, path1)

    def _make_folder(self, original: Any, path: Any, *_: Any, **__: Any) -> None:
        os.makedirs(self._place(path), exist_ok=True)

    def _remove(self, original: Any, path: Any, *_: Any, **__: Any) -> None:
        for place in filter(os.path.exists, map(self._place, path if isinstance(path, list) else [path])):
            self._local.rm(place, recursive=True)

    def _info(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has(path):
            return original(path, *args, **kwargs)
        return self._local.info(self._place(path, to_read=True)) | {"name": self._remote._strip_protocol(path)}

    def _list(self, original: Any, path: Any, detail: bool = True, **kwargs: Any) -> Any:
        if not self._has(path) or not os.path.isdir(place := self._place(path, to_read=True)):
            return original(path, detail=detail, **kwargs)
        try:
            entries = {entry["name"]: entry for entry in original(path, detail=True, **kwargs)}
        except FileNotFoundError:
            entries = {}
        folder = self._remote._strip_protocol(path).rstrip("/")
        entries |= {f"{folder}/{name}": self._remote.info(f"{folder}/{name}") for name in os.listdir(place)}
        return list(entries.values() if detail else entries)


def _as_coroutine(handler: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return call
