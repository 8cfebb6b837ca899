"""Parsers for config values as people type them, and dataclass fields that use them."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from trainperf._utils.files import expanded
from trainperf.errors import ConfigError, did_you_mean

# Returns the value in its one canonical form, or raises ValueError to say what was expected.
Parser = Callable[[Any], Any]

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_BYTES = {"b": 1} | {p + i + "b": base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _word(value: Any) -> str:
    return str(value).strip().lower()


def choice(*options: str, aliases: Mapping[str, str] | None = None) -> Parser:
    """One of `options`. YAML's `no` and `null` mean `none` where that is one of them."""
    known = {name.replace("_", "-"): name for name in options} | dict(aliases or {})
    if "none" in options:
        known |= {word: "none" for word, on in _FLAGS.items() if not on}

    def parse(value: Any) -> str:
        word = _word(value).replace("_", "-")
        if word not in known:
            raise ValueError(f"use one of {', '.join(options)}.{did_you_mean(word, options)}")
        return known[word]

    return parse


def boolean(value: Any) -> bool:
    if _word(value) not in _FLAGS:
        raise ValueError(f"use true or false.{did_you_mean(value, ['true', 'false'])}")
    return _FLAGS[_word(value)]


def _decimal(value: Any) -> Decimal | None:
    try:
        number = Decimal(_word(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() and math.isfinite(float(number)) else None


def integer(least: int, most: int = 2**62, words: tuple[str, ...] = ()) -> Parser:
    """A whole number in a range (`1e3` counts), or one of `words`."""

    def parse(value: Any) -> int | str:
        if _word(value) in words:
            return _word(value)
        number = _decimal(value)
        if number is None or not least <= number <= most or number != int(number):
            span = f"of {least} or more" if most == 2**62 else f"from {least} to {most}"
            raise ValueError(f"use a whole number {span}{''.join(f', or {w}' for w in words)}.")
        return int(number)

    return parse


def number(most: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        if (amount := _decimal(value)) is None or not 0 <= amount <= most:
            raise ValueError("use a number of 0 or more." if most == math.inf else f"use a number from 0 to {most}.")
        return float(amount)

    return parse


def _with_unit(value: Any, units: Mapping[str, int]) -> Decimal | None:
    match = re.fullmatch(r"(.*?\d\.?)\s*([a-z]*)", _word(value))
    amount = _decimal(match[1]) if match else None
    if not match or amount is None or amount <= 0 or match[2] not in units:
        return None
    return amount * units[match[2]]


class Bytes(int):
    """A size that is known to be in bytes, and so needs no unit."""


def byte_size(value: Any) -> Bytes:
    """Bytes. A bare number under a million is refused: `16` could mean MB or GB."""
    if isinstance(value, Bytes):
        return value
    amount = _with_unit(value, _BYTES | {p: _BYTES[p + "ib"] for p in "kmgt"} | {"": 1})
    if amount is None or (amount < 1e6 and _decimal(value) is not None):
        raise ValueError("use a size with a unit, such as 500MB, 8GB or 8GiB.")
    return Bytes(amount)


def duration(value: Any) -> float:
    amount = _with_unit(value, _SECONDS)
    if amount is None:
        raise ValueError("use a positive number of seconds, or a unit as in 10min or 2h.")
    return float(amount)


def fraction(value: Any) -> float:
    """A fraction, typed as `5%` or `0.05`."""
    amount = _decimal(_word(value).removesuffix("%"))
    percent = _word(value).endswith("%")
    if amount is None or amount < 0 or (amount >= 1 and not percent):
        raise ValueError("use a percentage such as 5%, or a fraction below 1 such as 0.05.")
    return float(amount / 100 if percent else amount)


def text(value: Any) -> str:
    if isinstance(value, dict | list | None) or not str(value).strip() or "\0" in str(value):
        raise ValueError("use text that is not empty.")
    return str(value)


def names(value: Any) -> list[str]:
    return [text(name) for name in (value if isinstance(value, list) else [value])]


def existing_path(value: Any) -> str:
    path = expanded(text(value))
    if not os.path.exists(path):
        siblings = [sibling.name for sibling in path.parent.glob("*")][:5000] if os.path.isdir(path.parent) else []
        raise ValueError(f"there is no such file or folder.{did_you_mean(path.name, siblings)}")
    return str(path.resolve())


def target(value: Any) -> str:
    place, _, function = text(value).rpartition(":")
    if not place or not function:
        raise ValueError("name a file or a module and a function in it, as in train.py:build.")
    return f"{existing_path(place) if place.endswith('.py') else place}:{function}"


def optional(parse: Parser) -> Parser:
    return lambda value: None if _word(value) in ("none", "null") else parse(value)


def nullable(parse: Parser) -> Parser:
    """Unlike `optional`, it leaves the word `none` to `parse`: `compile=none` is a choice."""
    return lambda value: None if value is None or _word(value) == "null" else parse(value)


def parse_value(key: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ConfigError(f"{key}={format_value(value)[:80]} is not valid: {error}") from None


def format_value(value: Any) -> str:
    """A value as it is typed in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def option(default: Any, parse: Parser, doc: str, **metadata: Any) -> Any:
    """A dataclass field with its parser and its line of help."""
    parse = optional(parse) if default is None else parse
    return dataclasses.field(default=default, metadata={"parse": parse, "doc": doc, **metadata})


def parsers(cls: Any) -> dict[str, Parser]:
    return {field.name: field.metadata["parse"] for field in dataclasses.fields(cls)}


def normalise(instance: Any) -> None:
    """Bring each field of a frozen dataclass to its canonical form."""
    for key, parse in parsers(instance).items():
        object.__setattr__(instance, key, parse_value(key, getattr(instance, key), parse))


def parse_key(key: str, value: Any, known: Mapping[str, Parser]) -> Any:
    if key not in known:
        raise ConfigError(f"Unknown key {key}.{did_you_mean(key, known)}")
    return parse_value(key, value, known[key])
