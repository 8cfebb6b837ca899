"""Text as bytes: any language works, and no tokenizer has to be fetched."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset

from trainperf.errors import ConfigError
from trainperf.recipes.corpus import read_corpus

VOCAB_SIZE = 256
IGNORE_INDEX = -100
VALIDATION_BYTES = 250_000
_VALIDATION_FRACTION = 0.1


class Windows(Dataset[dict[str, torch.Tensor]]):
    """Consecutive windows of a text, so that every byte but the first is predicted once. The last window is padded."""

    def __init__(self, text: np.ndarray, context: int) -> None:
        self.text, self.context = text, context

    def __len__(self) -> int:
        return -(-(len(self.text) - 1) // self.context)

    def __getitem__(self, i: int) -> dict[str, torch.Tensor]:
        window = torch.from_numpy(self.text[i * self.context :][: self.context + 1].astype(np.int64))
        padding = (0, self.context + 1 - len(window))
        labels = torch.nn.functional.pad(window[1:], padding, value=IGNORE_INDEX)
        ids = torch.nn.functional.pad(window[:-1], padding)
        return {"input_ids": ids, "labels": labels, "attention_mask": labels != IGNORE_INDEX}


class TextData(LightningDataModule):
    """Trains on the start of a text and validates on its last tenth, or on `val_bytes` spread evenly over that."""

    epochs_to_train = 1

    def __init__(
        self,
        text: np.ndarray,
        context: int = 128,
        batch_size: int = 16,
        synthetic: bool = False,
        val_bytes: int | None = None,
    ) -> None:
        super().__init__()
        cut = len(text) - max(2, int(_VALIDATION_FRACTION * len(text)))
        if cut < 2:
            raise ConfigError(f"The text has {len(text)} bytes, too few to train and validate on.")
        self.context, self.batch_size, self.synthetic = context, batch_size, synthetic
        self.train, held_out = Windows(text[:cut], context), Windows(text[cut:], context)
        self.val: Windows | Subset[dict[str, torch.Tensor]] = held_out
        self.data_notes: list[str] = []
        windows = -(-(val_bytes or VALIDATION_BYTES) // context)
        if windows < len(held_out):
            self.val = Subset(held_out, [i * len(held_out) // windows for i in range(windows)])
            self.data_notes.append(
                f"Validation is capped at {windows * context:,} bytes, spread over the last {len(text) - cut:,} "
                "of the text. data.val_bytes sets the cap."
            )

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, batch_size=self.batch_size)  # by name, or Lightning cannot rebuild it to predict

    def test_dataloader(self) -> DataLoader[Any]:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.val_dataloader()


def text_data(
    name: str = "text",
    root: str | None = None,
    size: int = 128,
    encoding: str | None = None,
    samples: int = 1024,
    val_bytes: int | None = None,
    batch_size: int | None = None,
) -> TextData:
    batch_size = batch_size or 16
    if name == "synthetic":
        return TextData(
            np.random.default_rng(0).integers(0, VOCAB_SIZE, samples * size, np.uint8), size, batch_size, synthetic=True
        )
    if root is None:  # the Python language reference, which ships with CPython
        return TextData(
            np.frombuffer("\n".join(topics.values()).encode(), np.uint8), size, batch_size, val_bytes=val_bytes
        )
    text, note = read_corpus(Path(root).expanduser(), encoding)
    data = TextData(text, size, batch_size, val_bytes=val_bytes)
    data.data_notes.insert(0, note)
    return data
