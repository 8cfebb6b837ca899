"""Prompts with a completion each, from a table."""

import os

from trainperf.recipes.table_data import Row, TableData

_UNITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class PromptData(TableData):
    """`root` is a JSONL, CSV or Parquet file, or a folder of such files named train, val and test."""

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        batch_size: int = 8,
        *,
        prompt_column: str = "prompt",
        completion_column: str = "completion",
        val_fraction: float = 0.1,
        encoding: str | None = None,
        name: str = "prompts",
    ) -> None:
        columns = {"prompt": str(prompt_column), "completion": str(completion_column)}
        super().__init__(root, columns, batch_size, val_fraction, encoding)

    def built_in_rows(self) -> list[Row]:
        """Numbers to be spelled digit by digit. Their lengths differ, as those of real completions do."""
        return [
            {"prompt": f"Spell {number}:", "completion": "".join(f" {_UNITS[int(digit)]}" for digit in str(number))}
            for number in range(0, 3000, 3)
        ]
