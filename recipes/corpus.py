"""Join text files into one file of UTF-8 in the cache, and say what was left out or guessed."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import chardet
import numpy as np
from filelock import FileLock

from trainperf._utils.files import RESULT_FOLDERS, cache_dir, digest, read_json, replacing, write_json
from trainperf.data.left_out import LeftOut
from trainperf.errors import ConfigError

_VERSION = 2
_CHUNK = 1 << 20
# How much of a file its encoding is told from.
_SAMPLE = 64 << 20
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Backspace, the escape of colour codes, and field separators. chardet takes a file with many of them for binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x08\x1b\x1c\x1d\x1e\x1f", b" " * 6)
# Valid UTF-8, and the encodings that chardet names from a byte-order mark.
_SELF_EVIDENT = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
_WAY_OUT = "Repair it, or name its encoding with data.encoding."


def read_corpus(root: Path, encoding: str | None = None) -> tuple[np.ndarray, list[str]]:
    """The text of a file or a folder, memory-mapped, and notes on how it was read."""
    paths = [root] if root.is_file() else sorted(_files(root))
    stats = [(path, path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else path for path in paths]
    name = digest(root.resolve())
    cached = cache_dir("text") / f"{name}-v{_VERSION}-{digest([encoding, stats])}.bin"
    with FileLock(cached.with_name(f"{name}.lock")):
        notes = read_json(cached.with_suffix(".json"))
        if notes is None or not cached.exists():
            for outdated in (*cached.parent.glob(f"{name}-*"), *cached.parent.glob(f".{name}-*.partial")):
                outdated.unlink()
            with replacing(cached) as out:
                notes = _convert(root, paths, encoding, out)
            write_json(cached.with_suffix(".json"), notes)
        if not cached.stat().st_size:
            raise ConfigError(f"data.root={root} holds no text. {notes[0]}")
        return np.memmap(cached, np.uint8, "r"), notes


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


def _convert(root: Path, paths: list[Path], named: str | None, out: IO[bytes]) -> list[str]:
    left_out, guessed = LeftOut(), defaultdict(list)
    for path in paths:
        name = path.name if path == root else str(path.relative_to(root))
        if not path.is_file():
            left_out.add(name, "not a file, or a broken link")
            continue
        try:
            with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
                if (encoding := named or _encoding_of(file.read(_SAMPLE + 1), path)) is None:
                    left_out.add(name, "not text")
                    continue
                file.seek(0)
                out.writelines(text.encode() for text in _decoded(file, encoding, path))
        except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, PermissionError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Repair or remove it.") from None
        if not named and encoding not in _SELF_EVIDENT:
            guessed[encoding].append(name)
    notes = [f"Text files read: {len(paths) - left_out.count:,}. {left_out.sentence()}"]
    for encoding, names in guessed.items():
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        files = ", ".join(names[:3]) + more
        notes.append(f"Not UTF-8, and read as {encoding}, which is a guess: {files}. data.encoding settles it.")
    return notes


def _encoding_of(sample: bytes, path: Path) -> str | None:
    """None for a file that is not text."""
    encoding = chardet.detect(
        sample.translate(_CONTROLS_AS_SPACES),
        max_bytes=_SAMPLE,
        compat_names=False,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["utf-7"],  # plain ASCII such as `+AOk-` would pass for it
    )["encoding"]
    if encoding == "ascii":  # so far: what follows the sample may be any UTF-8
        return "utf-8"
    if encoding and not encoding.startswith("utf"):
        _refuse_damaged_utf8(sample, path)
    return encoding


def _refuse_damaged_utf8(sample: bytes, path: Path) -> None:
    """One stray byte rules UTF-8 out for chardet, and any code page then garbles all the sound characters."""
    sound = sample.decode("utf-8", "ignore")
    stray_bytes = len(sample) - len(sound.encode())
    if stray_bytes and len(sound) - len(sound.encode("ascii", "ignore")) >= stray_bytes:
        list(_decoded(io.BytesIO(sample), "utf-8", path))  # raises, with the offset of the first


def _decoded(file: IO[bytes], encoding: str, path: Path) -> Iterator[str]:
    """In pieces, without a byte-order mark, with plain line ends, and with its last line ended."""
    try:
        "".encode(encoding)
    except LookupError:
        raise ConfigError(f"data.encoding={encoding} is not an encoding. Use a name such as utf-8 or cp1252.") from None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    last, is_over = "", False
    while not is_over:
        chunk = file.read(_CHUNK)
        is_over = not chunk
        try:
            text = decoder.decode(chunk, final=is_over)
        except UnicodeDecodeError as error:
            offset = file.tell() - len(error.object) + error.start
            problem = f"byte 0x{error.object[error.start]:02x} at offset {offset} is not valid {encoding}"
            raise ConfigError(f"Cannot read {path}: {problem}. {_WAY_OUT}") from None
        except UnicodeError as error:
            raise ConfigError(f"Cannot read {path} as {encoding}: {error}. {_WAY_OUT}") from None
        text = text if last else text.removeprefix("\ufeff")
        last = text[-1:] or last
        yield text
    if last not in ("", "\n"):
        yield "\n"
