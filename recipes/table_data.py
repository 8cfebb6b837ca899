"""The DataModule that `data=text_table` and `data=prompts` share."""

import functools
import os
from collections.abc import Callable
from typing import Any

from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from trainperf._utils.files import expanded
from trainperf.errors import ConfigError
from trainperf.recipes.splits import held_out
from trainperf.recipes.tables import find_tables, read_table

Row = dict[str, str]


class TableData(LightningDataModule):
    """Rows of an input and a target. `columns` maps those two keys, in that order, to the names in the files.

    The module that is trained turns rows into tensors, with its `collate`. Without one, batches hold the text itself.
    """

    epochs_to_train = 3

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        columns: dict[str, str],
        batch_size: int,
        val_fraction: float,
        encoding: str | None,
    ) -> None:
        super().__init__()
        if not 0 <= val_fraction <= 1:
            raise ConfigError(f"val_fraction={val_fraction} is not valid: use a number from 0 to 1.")
        self.root = None if root is None else expanded(root)
        self.columns, self.batch_size, self.val_fraction, self.encoding = columns, batch_size, val_fraction, encoding
        self.input_key, self.target_key = columns
        self.files = find_tables(self.root) if self.root else {}
        self.collate: Callable[[list[Row]], Any] | None = None
        self.data_notes: list[str] = []

    def built_in_rows(self) -> list[Row]:
        raise NotImplementedError

    def split(self, rows: list[Row]) -> list[bool]:
        """Whether each row is set aside for validation."""
        return held_out([self.identity(row) for row in rows], self.val_fraction)

    def identity(self, row: Row) -> str:
        """Rows with the same input stay on one side of the split."""
        return " ".join(row[self.input_key].casefold().split()) or row[self.target_key]

    def usable(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row[self.target_key].strip()]

    def note(self, text: str) -> None:
        self.data_notes.append(text)
        rank_zero_info(text)

    def sample(self) -> list[Row]:
        """Up to a thousand training rows, spread evenly."""
        rows = self._training_rows()
        return rows[:: -(-len(rows) // 1000)]

    def note_model(self, model: str | None, lengths: list[int], max_length: int) -> None:
        """Say how well the model suits the rows. `lengths` are those of `sample`, in tokens."""
        if self.root and model is None:
            self.note("This is a small model, trained from scratch. To fine-tune, give recipe.model=NAME.")
        if cut := sum(length > max_length for length in lengths):
            share = f"{100 * cut / len(lengths):.2g}" if cut < 0.99 * len(lengths) else "100"
            self.note(f"About {share}% of the rows are cut to {max_length:,} tokens. recipe.max_length sets that.")

    @functools.cached_property
    def splits(self) -> tuple[list[Row], list[Row]]:
        """The rows for training and for validation."""
        train = self._read("train") if self.root else self.built_in_rows()
        if "val" in self.files:
            val, source = self._read("val"), f"in {self.files['val'][0].name}"
            inputs = set(map(self.identity, train))
            if repeated := sum(self.identity(row) in inputs for row in val):
                source += f", of which {repeated:,} are in the training rows too, so the scores are too good"
        else:
            pairs, source = list(zip(train, self.split(train), strict=True)), "set aside from them"
            train, val = ([row for row, is_val in pairs if is_val == side] for side in (False, True))
        if self.root:
            self.note(f"Training: {len(train):,} rows. Validation: {len(val):,} {source}.")
        return train, val

    @functools.cached_property
    def test_rows(self) -> list[Row]:
        return self._read("test") if "test" in self.files else self.splits[1]

    @functools.cached_property
    def predict_rows(self) -> list[Row]:
        """Only inputs, in the file's order: of the one file, or else of a folder's unlabelled, test or val split."""
        key = self.input_key
        split = next((split for split in ("unlabelled", "test", "val", "train") if split in self.files), None)
        if split is None:
            return [{key: row[key]} for row in self.splits[1]]
        return [row for path in self.files[split] for row in read_table(path, {key: self.columns[key]}, self.encoding)]

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._training_rows(), shuffle=True)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._loader(self.splits[1]) if self.splits[1] else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_rows)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.predict_rows)

    def _training_rows(self) -> list[Row]:
        if not self.splits[0]:
            raise ConfigError(f"{self.root} leaves no rows to train on. Add a training file, or lower val_fraction.")
        return self.splits[0]

    def _loader(self, rows: Any, shuffle: bool = False) -> DataLoader[Any]:
        module = self.trainer.lightning_module if self.trainer else None
        collate = getattr(module, "collate", self.collate)
        return DataLoader(rows, batch_size=self.batch_size, shuffle=shuffle, collate_fn=collate)

    def _read(self, split: str) -> list[Row]:
        rows = []
        for path in self.files.get(split, ()):
            table = [row for row in read_table(path, self.columns, self.encoding) if any(map(str.strip, row.values()))]
            if not (usable := self.usable(table)):
                raise ConfigError(f"{path} has no row with both a {' and a '.join(self.columns.values())}.")
            if len(usable) < len(table):
                self.note(f"Rows of {path.name} left out for an empty cell: {len(table) - len(usable):,}.")
            rows += usable
        return rows
