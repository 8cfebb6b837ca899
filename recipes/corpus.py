"""Join text files into one UTF-8 file in the cache."""

import bz2
import gzip
import lzma
import mimetypes
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from trainperf._utils.files import RESULT_FOLDERS, cache_dir, read_json, replacing, write_json
from trainperf._utils.fingerprint import digest
from trainperf.data.skipped_files import SkippedFiles
from trainperf.errors import ConfigError

_VERSION = 3
_CHUNK = 1 << 20
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BINARY_APPLICATIONS = ("pdf", "zip", "x-tar", "octet-stream", "x-python-code")
_BINARY_TYPES = ("image/", "audio/", "video/", *(f"application/{name}" for name in _BINARY_APPLICATIONS))
_WAY_OUT = "Save it as UTF-8, remove it, or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."


def read_corpus(root: Path, encoding: str | None = None) -> tuple[np.ndarray, str]:
    """The text of a file or a folder, memory-mapped, and a note on the files that were read and left out."""
    paths = [root] if root.is_file() else sorted(_files(root))
    stats = [(path, path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else path for path in paths]
    name = digest(root.resolve())
    cached = cache_dir("text") / f"{name}-v{_VERSION}-{digest([encoding, stats])}.bin"
    with FileLock(cached.with_name(f"{name}.lock")):
        note = read_json(cached.with_suffix(".json"))
        if note is None or not cached.exists():
            for outdated in (*cached.parent.glob(f"{name}-*"), *cached.parent.glob(f".{name}-*.partial")):
                outdated.unlink()
            with replacing(cached) as out:
                note = _join(root, paths, encoding, out)
            write_json(cached.with_suffix(".json"), note)
        if not cached.stat().st_size:
            raise ConfigError(f"data.root={root} holds no text. {note}")
        return np.memmap(cached, np.uint8, "r"), note


def _files(root: Path) -> Iterator[Path]:
    """Linked folders are followed, and each folder is read once."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise ConfigError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", *RESULT_FOLDERS)))
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _join(root: Path, paths: list[Path], encoding: str | None, out: IO[bytes]) -> str:
    skipped, types = SkippedFiles(), mimetypes.MimeTypes()  # Python's own table, which is the same on every machine
    for path in paths:
        if not path.is_file():
            skipped.add(str(path.relative_to(root)), "not a file, or a broken link")
        elif path != root and (types.guess_type(path)[0] or "").startswith(_BINARY_TYPES):
            skipped.add(str(path.relative_to(root)), "not text")
        else:
            try:
                out.writelines(text.encode() for text in _read(path, encoding))
            except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, PermissionError) as error:
                raise ConfigError(f"Cannot read {path}: {error}. Repair or remove it.") from None
            except UnicodeError as error:
                raise ConfigError(f"Cannot read {path}: {error}. {_WAY_OUT}") from None
            except LookupError:
                raise ConfigError(f"data.encoding={encoding} is not an encoding, such as utf-8 or cp1252.") from None
    return f"Text files read: {len(paths) - skipped.count:,}. {skipped.sentence()}"


def _read(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in chunks, without a byte-order mark, with plain line ends, and with its last line ended."""
    last = ""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding or "utf-8") as file:
        try:
            while text := file.read(_CHUNK):
                if not encoding and "\0" in text:  # English in UTF-16 would otherwise pass for UTF-8
                    raise UnicodeError("it holds a NUL character, which needs data.encoding=utf-8 if it is meant")
                yield (last := text if last else text.removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            byte, offset = error.object[error.start], file.buffer.tell() - len(error.object) + error.start
            raise UnicodeError(f"byte 0x{byte:02x} at offset {offset} is not valid {file.encoding}") from None
    if last and not last.endswith("\n"):
        yield "\n"
