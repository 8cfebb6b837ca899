"""The cache folder, and atomic writes: after a crash or on a full disk, a file keeps its old content."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainperf._utils.optional import platformdirs
from trainperf.errors import TrainperfError

# Folders that trainperf writes in a project. Readers of data skip them, for `data.root=.`.
RESULT_FOLDERS = ("trainperf-runs", "mlartifacts")


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this does not raise on a typo such as `~data`."""
    return Path(os.path.expanduser(path))


def cache_home() -> Path:
    return expanded(os.environ.get("TRAINPERF_CACHE") or platformdirs.user_cache_dir("trainperf"))


def cache_dir(*parts: str) -> Path:
    """A folder for what can be rebuilt: indexes, decoded images, downloads."""
    folder = cache_home().joinpath(*parts)
    with writing(folder, "Set TRAINPERF_CACHE to a folder that can be written."):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Turn an OSError into a one-line error about `path`."""
    try:
        yield
    except OSError as error:
        raise TrainperfError(f"Cannot write {path}: {error.strerror or error}. {advice}".strip()) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
            with path.open("wb") as file:
                yield file
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, default=str) + "\n")


def read_json(path: Path) -> Any:
    """The file's content, or None if it is missing or a power cut left it incomplete."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
