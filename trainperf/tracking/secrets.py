"""Keep credentials out of everything that is stored or shown."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
_WORDS = "password|passwd|pwd|passphrase|secret|token|credentials?|authorization|signature|sig"
_WORDS += "|(?:api|access|secret|private|account|wandb)[_-]?key"
_SECRET_KEY = re.compile(rf"(?:^|[._-]|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})$")
_VOCABULARY_KEY = re.compile(r"(?:pad|eos|bos|unk|sep|cls|mask)[_-]token$")
_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(rf"(?i)([?&;][\w-]*(?:{_WORDS})=)([^&;\s]+)")
# Replacing shorter values throughout a log would garble it.
_MIN_LENGTH = 6
# In a command, these take no value or hold no credential: `--no-token`, `use_auth_token=true`, `--max-token 512`.
_SWITCH = re.compile(r"^-+(?:no|use|with|without)[_-]")
_PLAIN_WORD = re.compile(r"(?i)true|false|none|null|")
_SMALL_NUMBER = re.compile(r"(?i).*(?:token|sig)=-?(?:\d{1,5}|\d*\.\d+)(?:e-?\d+)?")


def _is_secret(key: str, value: Any) -> bool:
    plain = value is None or isinstance(value, bool)
    return not plain and bool(_SECRET_KEY.search(key)) and not _VOCABULARY_KEY.search(key)


def _credentials(words: list[str]) -> dict[int, str]:
    """The position and value of each credential in a command: `--api-key X`, `--api-key=X` or `token=X`."""
    credentials = {}
    for position, word in enumerate(words):
        key, equals, value = word.partition("=")
        before = words[position - 1] if position else ""
        if before.startswith("-") and "=" not in before and _is_secret(before, word) and not word.startswith("--"):
            if _SWITCH.match(before):
                continue
            key, value = before, word
        elif not equals:
            continue
        is_plain = _PLAIN_WORD.fullmatch(value) or _SMALL_NUMBER.fullmatch(f"{key}={value}")
        if _is_secret(key.lstrip("+"), value) and not is_plain:
            credentials[position] = value
    return credentials


def hide_command(words: list[str], known: Iterable[str] = ()) -> str:
    """The command as it is typed in a shell, without its credentials."""
    shown = list(words)
    for position, value in _credentials(words).items():
        shown[position] = words[position].removesuffix(value) + HIDDEN
    return shlex.join(hide(shown, known))


def _hide_value(key: str, value: Any, known: Iterable[str]) -> Any:
    if key == "command" and isinstance(value, str):
        with contextlib.suppress(ValueError):  # other text under that name
            return hide_command(shlex.split(value), known)
    return HIDDEN if _is_secret(key, value) else hide(value, known)


def hide(content: Any, known: Iterable[str] = ()) -> Any:
    """A copy of text, or of JSON-like content, without secret keys' values, passwords in URIs or `known` values."""
    if isinstance(content, Mapping):
        return {key: _hide_value(str(key), value, known) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [hide(item, known) for item in content]
    if not isinstance(content, str):
        return content
    for secret in known:
        content = content.replace(secret, HIDDEN)
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, content))


def secrets_in(config: Mapping[str, Any]) -> list[str]:
    """The credentials in a flat config and in the environment, to be hidden wherever else they turn up."""
    secrets = set(_credentials(shlex.split(config.get("command", ""))).values())
    for key, value in (*config.items(), *os.environ.items()):
        if _is_secret(key, value) and key not in ("PWD", "OLDPWD"):
            secrets.add(str(value))
        if key in config or key.startswith("MLFLOW"):
            secrets |= {info.rpartition(":")[2] for info in _USER_INFO.findall(str(value))}
            secrets |= {secret for _, secret in _QUERY.findall(str(value))}
    secrets |= {unquote(secret) for secret in secrets}
    return sorted((secret for secret in secrets if len(secret) >= _MIN_LENGTH), key=len, reverse=True)
