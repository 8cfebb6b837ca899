"""Read YAML as editors save it, within limits, with errors that name the line."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainperf._utils.files import expanded
from trainperf.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 20_000
# A config has too few words to tell one legacy code page from another, so only that of Western Windows is among these.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@dataclass
class YamlFile:
    path: Path
    text: str
    content: dict[str, Any]
    lines: dict[str, int]  # of each key, dotted if it is nested

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.lines.get(key, 1)}"


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """PyYAML gives no line for a value that does not fit its type, such as a date in the thirteenth month."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            problem = f"{node.value} is no {node.tag.rpartition(':')[2]}. For text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_yaml(path: Path) -> YamlFile:
    text, encoding = _read_text(path)
    try:
        _check_limits(text, path)
        root, content = yaml.compose(text, yaml.SafeLoader), yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket, or a key without its colon, is noticed only further down.
        is_unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if content is None or root is None:
        return YamlFile(path, text, {}, {})
    if not isinstance(content, dict) or root.tag != yaml.SafeLoader.DEFAULT_MAPPING_TAG:
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: expected lines such as `precision: bf16`.")
    file = YamlFile(path, text, {str(key): value for key, value in content.items()}, dict(_lines(root, path)))
    for key, value in leaves(file.content):
        if "\ufffd" in f"{key}{value}":  # in a comment it does no harm
            raise ConfigError(f"{file.place(key)}: {key} holds a byte that is not valid {encoding}. Type it again.")
        if not encoding.lower().startswith("utf") and not str(value).isascii():
            warnings.warn(f"{file.place(key)}: this file is not UTF-8, so {key} was read as {encoding}.", stacklevel=2)
    return file


def leaves(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that holds no further keys, with its dotted key."""
    for key, value in content.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_text(path: Path) -> tuple[str, str]:
    """Also returns the encoding."""
    import chardet  # here, since most processes that import this module read no file

    try:
        with expanded(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config.")
    if not (encoding := chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=MAX_BYTES)["encoding"]):
        line = re.split(rb"[\x00-\x08\x0e-\x1f]", raw, maxsplit=1)[0].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: a control character, so this is not a text file. Save it as UTF-8.")
    # Text pasted from a web page brings no-break spaces.
    return raw.decode(encoding, errors="replace").replace("\xa0", " "), encoding


def _lines(mapping: yaml.Node, path: Path, prefix: str = "") -> Iterator[tuple[str, int]]:
    seen: dict[str, int] = {}
    for key, value in mapping.value:
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in seen and key.value != "<<":
            raise ConfigError(f"{path}, line {line}: {name} is already set on line {seen[name]}.")
        seen[name] = line
        yield name, line
        if isinstance(value, yaml.MappingNode):
            yield from _lines(value, path, f"{name}.")


def _check_limits(text: str, path: Path) -> None:
    """Count on the event stream, so that nested aliases are refused before they expand."""
    values = 0
    anchors: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            anchors[event.anchor] = MAX_VALUES + 1  # an alias to a node that is still open never ends
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchors[anchor] = values - before
        elif isinstance(event, yaml.NodeEvent):
            values += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH or values > MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(
                f"{path}, line {line}: over the limit for a config "
                f"({MAX_DEPTH} levels of nesting, {MAX_VALUES:,} values)."
            )
