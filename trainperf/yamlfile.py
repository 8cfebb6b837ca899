"""Read YAML as editors save it, within limits, with errors that name the line."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from trainperf.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 20_000


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's mapping, and the line of each top-level key."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config.")
    text = _decode(raw)
    try:
        _check_limits(text, path)
        root, content = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if content is None or root is None:
        return {}, {}
    if not isinstance(content, dict):
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: expected lines such as `precision: bf16`.")
    lines: dict[str, int] = {}
    for key, _ in root.value:
        line = key.start_mark.line + 1
        if lines.setdefault(key.value, line) != line:
            raise ConfigError(f"{path}, line {line}: {key.value} is already set on line {lines[key.value]}.")
    return {str(key): value for key, value in content.items()}, lines


def _decode(raw: bytes) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    # Text pasted from a web page brings no-break spaces.
    return text.replace("\xa0", " ")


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
