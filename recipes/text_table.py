"""Texts with a label each, from a table."""

import functools
import itertools
import os
import re
import unicodedata
from collections import Counter

from trainperf.data.image_folder.layout import join_names
from trainperf.errors import ConfigError
from trainperf.recipes.splits import held_out
from trainperf.recipes.table_data import Row, TableData


class TextTableData(TableData):
    """`root` is a CSV, JSONL or Parquet file, or a folder of such files named train, val and test."""

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        batch_size: int = 32,
        *,
        text_column: str = "text",
        label_column: str = "label",
        val_fraction: float = 0.1,
        encoding: str | None = None,
        name: str = "text_table",
    ) -> None:
        super().__init__(
            root, {"text": str(text_column), "label": str(label_column)}, batch_size, val_fraction, encoding
        )

    @functools.cached_property
    def classes(self) -> list[str]:
        """The labels of the training rows: in order of size if they are all numbers, else of the alphabet."""
        spellings: dict[str, Counter[str]] = {}
        for row in self.splits[0]:
            spellings.setdefault(label_key(row["label"]), Counter())[row["label"]] += 1
        classes = [max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()]
        classes.sort(key=float if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes) else label_key)
        if len(classes) < 2:
            raise ConfigError(
                f"A classifier needs two labels or more, and the training rows of {self.root} have "
                f"{join_names(classes) or 'none'}. If they are in another column, name it with data.label_column."
            )
        if unknown := sorted({row["label"] for row in self.splits[1] if label_key(row["label"]) not in spellings}):
            raise ConfigError(f"The validation rows have labels that the training rows lack: {join_names(unknown)}.")
        merged = [" and ".join(counts) for counts in spellings.values() if len(counts) > 1]
        if self.root:
            alike = f" Taken to be one: {join_names(merged)}." if merged else ""
            self.note(f"Classes ({len(classes):,}): {join_names(classes, 10)}.{alike}")
        return classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def usable(self, rows: list[Row]) -> list[Row]:
        return [row | {"label": _label(row["label"])} for row in super().usable(rows) if row["text"].strip()]

    def split(self, rows: list[Row]) -> list[bool]:
        labels = [label_key(row["label"]) for row in rows]
        return held_out([self.identity(row) for row in rows], self.val_fraction, labels)

    def built_in_rows(self) -> list[Row]:
        """One-line reviews. A `not` turns the adjective around, so no single word gives the label away."""
        subjects = [
            "film",
            "book",
            "meal",
            "room",
            "staff",
            "music",
            "hotel",
            "game",
            "phone",
            "coffee",
            "show",
            "trip",
        ]
        adjectives = {"positive": "good great lovely superb fun", "negative": "bad awful boring poor dull"}
        rows = []
        for subject, verb, degree, negation in itertools.product(
            subjects, ("was", "is"), ("", "really ", "very ", "that "), ("", "not ")
        ):
            for label, opposite in itertools.permutations(adjectives):
                for adjective in adjectives[opposite if negation else label].split():
                    rows.append({"text": f"The {subject} {verb} {negation}{degree}{adjective}.", "label": label})
        return rows


def label_key(label: object) -> str:
    """Equal for the spellings of one label, such as `True` and `TRUE`, or `1` and `1.0`. `a` and `A` are two."""
    name = _label(unicodedata.normalize("NFKC", str(label)))
    return name.casefold() if len(name) > 1 else name


def _label(cell: str) -> str:
    """A column of whole numbers that has an empty cell is often saved as 1.0, 2.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", " ".join(cell.split())))
