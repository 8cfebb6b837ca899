"""Read columns of text from CSV, JSON Lines and Parquet files."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from trainperf.data.image_folder.layout import SPLIT_NAMES, join_names
from trainperf.errors import ConfigError, describe_error, did_you_mean
from trainperf.recipes.extras import require

_PARQUET, _JSON, _CSV = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = ",;\t|"
_LINES_TO_HEADER = 20  # a title and notes may stand above it
_LONGEST_CELL = 2**31 - 1


def find_tables(root: Path) -> dict[str, list[Path]]:
    """The files of each split. In a folder, a word in a file's name or in its folder's tells which it belongs to."""
    if not root.is_dir():
        return {"train": [root]}
    tables = sorted(
        path
        for path in (*root.glob("*"), *root.glob("*/*"))
        if _suffix(path) in _PARQUET + _JSON + _CSV
        and path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(root).parts)
    )
    splits: dict[str, list[Path]] = {}
    for path in tables:
        words = set(re.findall(r"[a-z]+", str(path.relative_to(root)).lower()))
        if named := [split for split, spellings in SPLIT_NAMES.items() if words.intersection(spellings)]:
            splits.setdefault(named[-1], []).append(path)
    if not splits and len(tables) != 1:
        found = join_names(path.name for path in tables) or "no CSV, JSONL or Parquet file"
        raise ConfigError(f"{root} holds {found}. Point data.root at one file, or name them train, val and test.")
    return splits or {"train": tables}


def read_table(path: Path, columns: dict[str, str], encoding: str | None = None) -> list[dict[str, str]]:
    """`columns` maps each key of a row, which `data.KEY_column` sets, to its column's name.

    Every cell is text, exactly as it was saved, and an empty one is "".
    """
    if _suffix(path) in _SPREADSHEETS:
        raise ConfigError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    try:
        if _suffix(path) in _PARQUET:
            header, rows = _parquet(path, columns.values())
        elif _suffix(path) in _JSON:
            header, rows = _json(path, _text(path, encoding))
        else:
            header, rows = _csv(path, _text(path, encoding), columns.values())
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    places = {key: _position(path, header, key, name) for key, name in columns.items()}
    return [{key: _cell(path, columns[key], row[place]) for key, place in places.items()} for row in rows]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text(path: Path, encoding: str | None) -> str:
    way_out = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding or "utf-8") as file:
            text = file.read()
    except UnicodeError as error:
        raise ConfigError(f"Cannot read {path}: {error}. {way_out}") from None
    except LookupError:
        raise ConfigError(f"data.encoding={encoding} is not an encoding, such as utf-8 or cp1252.") from None
    if not encoding and "\0" in text[:2]:  # English in UTF-16 would otherwise pass for UTF-8
        raise ConfigError(f"Cannot read {path}: it holds NUL characters. {way_out}")
    # Files that were joined have a byte-order mark each. DOS ended a file with Ctrl-Z.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _parquet(path: Path, names: Collection[str]) -> tuple[list[str], list[Sequence[Any]]]:
    parquet = require("pyarrow.parquet", extra="text")
    try:
        header = parquet.read_schema(path).names
        wanted = [name for name in header if _plain(name) in map(_plain, names)]
        columns = [column.to_pylist() for column in parquet.read_table(path, columns=wanted).columns]
    except ValueError as error:
        raise ConfigError(f"Cannot read {path} as Parquet. {describe_error(error)}") from None
    return wanted + [name for name in header if name not in wanted], list(zip(*columns, strict=True))


def _json(path: Path, text: str) -> tuple[list[str], list[Sequence[Any]]]:
    """Objects one after another, on one line each or on several, or an array of them."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    records: list[Any] = []
    at = len(text) - len(text.lstrip())
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
            found = value if isinstance(value, list) else [value]
            if not all(isinstance(record, dict) for record in found):
                raise json.JSONDecodeError("Expecting an object with a key for each column", text, at)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: {error.msg}. Repair or remove that line.") from None
        records += found
        at = gap.match(text, end).end()  # type: ignore[union-attr]
    header = list(dict.fromkeys(key for record in records for key in record))
    return header, [[record.get(key) for key in header] for record in records]


def _csv(path: Path, text: str, names: Collection[str]) -> tuple[list[str], list[Sequence[Any]]]:
    pandas = require("pandas", extra="text")
    csv.field_size_limit(_LONGEST_CELL)
    start, delimiter = _find_header(text, names)
    # Without `header=None` pandas would accept a row with too many cells, and its C engine accepts stray quotes.
    options = {"sep": delimiter, "header": None, "dtype": str, "keep_default_na": False, "engine": "python"}
    options["skipinitialspace"] = f"{delimiter} " in text[start:].partition("\n")[0]

    def parse(quoting: int) -> list[Any]:
        return pandas.read_csv(io.StringIO(text[start:]), quoting=quoting, **options).to_numpy().tolist()

    try:
        try:
            header, *rows = parse(csv.QUOTE_MINIMAL)
        except pandas.errors.ParserError:
            if delimiter != "\t":
                raise
            header, *rows = parse(csv.QUOTE_NONE)  # many programs write quotes into a TSV as they are
    except pandas.errors.EmptyDataError:
        return [], []
    except pandas.errors.ParserError as error:
        raise ConfigError(
            f"Cannot read {path}: {str(error).rstrip('.')}. Put a cell that holds {delimiter!r} or a quote in "
            "quotes, and double the quotes inside it."
        ) from None
    return header, [row for row in rows if row != header]  # files that were joined repeat their header


def _find_header(text: str, names: Collection[str]) -> tuple[int, str]:
    """Where the line starts that has the most of the columns' names, and the delimiter that gives them."""
    wanted, candidates = set(map(_plain, names)), []
    for line in itertools.islice(re.finditer(r".+", text), _LINES_TO_HEADER):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[0]], delimiter=delimiter, skipinitialspace=True))
            matches = len(wanted.intersection(map(_plain, cells)))
            candidates.append(((matches, -line.start(), len(cells)), line.start(), delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (0, ",")


def _plain(name: Any) -> str:
    return " ".join(str(name).split()).casefold()


def _position(path: Path, header: list[str], key: str, name: str) -> int:
    def where(matches: Iterable[bool]) -> list[int]:
        return [position for position, match in enumerate(matches) if match]

    found = where(each == name for each in header) or where(_plain(each) == _plain(name) for each in header)
    if len(found) > 1:
        raise ConfigError(f"{path} has {len(found)} columns named {name}. Rename all but one.")
    if not header:
        raise ConfigError(f"{path} is empty.")
    if not found:
        known = [str(each)[:30] for each in header]
        raise ConfigError(
            f"{path} has no column {name}. Name another with data.{key}_column: its columns are "
            f"{join_names(known, 10)}.{did_you_mean(name, known)}"
        )
    return found[0]


def _cell(path: Path, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ConfigError(f"In {path}, the column {column} holds a {type(value).__name__}. It must hold text.")
    if value is None or value != value:
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    # JSON can hold half of an emoji, which tokenizers refuse.
    return text if text.isascii() else text.encode(errors="replace").decode()
