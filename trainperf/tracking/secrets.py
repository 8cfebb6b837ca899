"""Keep credentials out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
_WORDS = "password|passwd|pwd|passphrase|secret|token|credentials?|authorization|signature|sig"
_WORDS += "|(?:api|access|secret|private|account)[_-]?key"
_SECRET_KEY = re.compile(rf"(?:^|[._-]|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})$")
_VOCABULARY_KEY = re.compile(r"(?:pad|eos|bos|unk|sep|cls|mask)_token$")
_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(rf"(?i)([?&;][\w-]*(?:{_WORDS})=)([^&;\s]+)")
# Replacing shorter values throughout a log would garble it.
_MIN_LENGTH = 6


def _is_secret(key: str, value: Any) -> bool:
    plain = value is None or isinstance(value, bool)
    return not plain and bool(_SECRET_KEY.search(key)) and not _VOCABULARY_KEY.search(key)


def hide(content: Any, known: Iterable[str] = ()) -> Any:
    """A copy of text, or of JSON-like content, without secret keys' values, passwords in URIs or `known` values."""
    if isinstance(content, Mapping):
        return {key: HIDDEN if _is_secret(str(key), value) else hide(value, known) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [hide(item, known) for item in content]
    if not isinstance(content, str):
        return content
    for secret in known:
        content = content.replace(secret, HIDDEN)
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, content))


def secrets_in(config: Mapping[str, Any]) -> list[str]:
    """The credentials in a flat config and in the environment, to be hidden wherever else they turn up."""
    found = set()
    for key, value in (*config.items(), *os.environ.items()):
        if _is_secret(key, value) and key not in ("PWD", "OLDPWD"):
            found.add(str(value))
        if key in config or key.startswith("MLFLOW"):
            found |= {info.rpartition(":")[2] for info in _USER_INFO.findall(str(value))}
            found |= {secret for _, secret in _QUERY.findall(str(value))}
    found |= {unquote(secret) for secret in found}
    return sorted((secret for secret in found if len(secret) >= _MIN_LENGTH), key=len, reverse=True)
