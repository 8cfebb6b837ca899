"""Read a YAML file, with errors that name the line."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainperf._utils.config_limits import MAX_BYTES, check_values, check_yaml
from trainperf._utils.files import expanded
from trainperf.errors import ConfigError


@dataclass
class YamlFile:
    path: Path
    text: str
    content: dict[str, Any]
    places: dict[str, str]  # "FILE, line N" for each key, which is dotted if it is nested


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """PyYAML gives no line for a value that does not fit its type, such as a date in the thirteenth month."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            problem = f"{node.value[:80]} is not a valid {node.tag.rpartition(':')[2]}. For text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_yaml(path: Path) -> YamlFile:
    try:
        with expanded(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config.")
    try:
        loader = _Loader(raw)
        text = raw.decode(loader.encoding or "utf-8").removeprefix("\ufeff")
        check_yaml(text, path)
        root = loader.get_single_node()
        places = dict(_places(root, path)) if isinstance(root, yaml.MappingNode) else {}
        content = loader.construct_document(root) if root else None
    except yaml.reader.ReaderError as error:
        # The position of a control character is in characters, and that of a bad byte in bytes.
        is_control = error.encoding == "unicode"
        line = raw.decode("utf-8" if is_control else "latin-1", "replace").count("\n", 0, error.position) + 1
        problem = "a control character" if is_control else f"a byte that is not {error.encoding.upper()}"
        raise ConfigError(f"{path}, line {line}: {problem}. Save the file as UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket, or a key without its colon, is noticed only further down.
        is_unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        problem = f"not valid YAML: {error.problem}.{_no_break_spaces(text)}"
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}") from None
    if root and not isinstance(content, dict | None):
        problem = f"expected lines such as `precision: bf16`.{_no_break_spaces(text)}"
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: {problem}")
    try:
        check_values([content])  # the totals, and the nesting that aliases add
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return YamlFile(path, text, {str(key): value for key, value in (content or {}).items()}, places)


def _no_break_spaces(text: str) -> str:
    """They come with text that is pasted from a web page, and cannot be seen."""
    before, found, _ = text.partition("\xa0")
    return f" Line {before.count(chr(10)) + 1} has a no-break space: type a plain one." if found else ""


def leaves(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that holds no further keys, with its dotted key."""
    for key, value in content.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _places(mapping: yaml.MappingNode, path: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Also refuses a repeated key, where PyYAML would keep the last."""
    lines: dict[str, int] = {}
    for key, value in mapping.value:
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in lines and key.value != "<<":
            raise ConfigError(f"{path}, line {line}: {name} is already set on line {lines[name]}.")
        if name.startswith(f"{prefix}\xa0"):
            raise ConfigError(f"{path}, line {line}: indented with no-break spaces. Type plain ones.")
        lines[name] = line
        yield name, f"{path}, line {line}"
        if isinstance(value, yaml.MappingNode):
            yield from _places(value, path, f"{name}.")
