"""Text as bytes: any language works, and no tokenizer has to be fetched."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from trainperf.errors import ConfigError
from trainperf.files import cache_dir, digest, replacing

VOCABULARY = 256
IGNORED = -100
_VERSION = 1
_VALIDATION_SHARE = 0.1
_CHUNK = 1 << 20
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}


class Windows(Dataset[dict[str, torch.Tensor]]):
    """Consecutive pieces of a text, such that every byte but the first is predicted once. The last is padded."""

    def __init__(self, text: np.ndarray, context: int) -> None:
        self.text, self.context = text, context

    def __len__(self) -> int:
        return -(-(len(self.text) - 1) // self.context)

    def __getitem__(self, i: int) -> dict[str, torch.Tensor]:
        piece = torch.from_numpy(self.text[i * self.context :][: self.context + 1].astype(np.int64))
        padding = (0, self.context + 1 - len(piece))
        labels = torch.nn.functional.pad(piece[1:], padding, value=IGNORED)
        ids = torch.nn.functional.pad(piece[:-1], padding)
        return {"input_ids": ids, "labels": labels, "attention_mask": labels != IGNORED}


class TextData(LightningDataModule):
    """Trains on the start of a text and validates on its last tenth."""

    epochs_to_train = 1

    def __init__(self, text: np.ndarray, context: int = 128, batch_size: int = 16, synthetic: bool = False) -> None:
        super().__init__()
        cut = len(text) - max(2, int(_VALIDATION_SHARE * len(text)))
        if cut < 2:
            raise ConfigError(f"The text has {len(text)} bytes, too few to train and validate on.")
        self.train, self.val = Windows(text[:cut], context), Windows(text[cut:], context)
        self.context, self.batch_size, self.synthetic = context, batch_size, synthetic

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, self.batch_size)


def text_data(
    name: str = "text",
    root: str | None = None,
    size: int = 128,
    encoding: str | None = None,
    samples: int = 1024,
    **image_keys: Any,
) -> TextData:
    if name == "synthetic":
        return TextData(
            np.random.default_rng(0).integers(0, VOCABULARY, samples * size, np.uint8), size, synthetic=True
        )
    if name != "text":
        raise ConfigError(f"recipe=gpt trains on data=text or data=synthetic, and not on data={name}.")
    if root is None:  # the Python language reference, which ships with CPython
        return TextData(np.frombuffer("\n".join(topics.values()).encode(), np.uint8), size)
    return TextData(read_text(Path(root).expanduser(), encoding), size)


def read_text(root: Path, encoding: str | None = None) -> np.ndarray:
    """A file, or all text files in a folder, as UTF-8 with plain line ends, memory-mapped from the cache."""
    paths = [root] if root.is_file() else sorted(_files(root))
    stamp = digest([encoding, [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]])
    name = digest(root.resolve())
    cached = cache_dir("text") / f"{name}-v{_VERSION}-{stamp}.bin"
    if not cached.exists():
        for outdated in cached.parent.glob(f"{name}-*.bin"):
            outdated.unlink(missing_ok=True)
        with replacing(cached) as out:
            for path in paths:
                for chunk in _chunks(path, encoding):
                    out.write(chunk.encode())
    if not cached.stat().st_size:
        raise ConfigError(f"data.root={root} holds no text.")
    return np.memmap(cached, np.uint8, "r")


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield from (path for name in names if not name.startswith(".") and (path := Path(folder, name)).is_file())


def _chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Nothing for a file that is not text. Each file's last line is ended."""
    encoding = encoding or _encoding_of(path)
    if encoding is None:
        return
    last = "\n"
    try:
        with path.open(encoding=encoding) as file:
            while chunk := file.read(_CHUNK):
                last = chunk[-1]
                yield chunk
    except (UnicodeError, LookupError) as error:
        raise ConfigError(f"Cannot read {path} as {encoding}: {error}. Name its encoding with data.encoding.") from None
    yield "" if last == "\n" else "\n"


def _encoding_of(path: Path) -> str | None:
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        head = file.read(_CHUNK)
        for name, marks in _MARKS.items():
            if head.startswith(marks):
                return name
        if b"\0" in head:  # binary, or UTF-16 without its mark
            guess = from_bytes(head, cp_isolation=["utf_16_le", "utf_16_be"]).best()
            return guess.encoding if guess and head.count(0) > len(head) / 10 else None
        decoder, chunk = codecs.getincrementaldecoder("utf-8")(), head
        try:
            while chunk:
                decoder.decode(chunk)
                chunk = file.read(_CHUNK)
            return "utf-8-sig"
        except UnicodeDecodeError:
            sample = chunk[: chunk.rfind(b"\n") + 1] or chunk
    guesses = from_bytes(sample)
    best = guesses.best()
    # Mostly ASCII with a few accents fits many code pages about equally, and Windows' Western one is the likeliest.
    western = sum(byte > 127 for byte in sample) < len(sample) / 5 and not set(sample) & {0x81, 0x8D, 0x8F, 0x90, 0x9D}
    return "cp1252" if western else best.encoding if best else None
