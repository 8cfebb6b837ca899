"""Keep credentials out of everything that is stored or shown, and leave all else as it is."""

import contextlib
import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from trainperf._utils.values import show

HIDDEN = "***"


def _ending_in(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[._/-]|(?<=[a-z])(?=[A-Z]))(?i:{words})$")


_ISSUERS = "api|access|secret|private|account|auth|client|wandb|hf|hub|openai|comet|neptune|mlflow|tracking|github"
# Whatever such a key holds is a credential.
_CERTAIN = _ending_in(
    rf"(?:pg|db)?password|passwd|pwd|passphrase|secret|authorization|(?:db|user|smtp)[_-]?pass|(?:{_ISSUERS})[._-]?key"
    rf"|(?:{_ISSUERS}|bearer|session|refresh|bot)[._-]?token"
)
# These words also end the names of hyperparameters, so the value has to look the part.
_POSSIBLE = _ending_in(r"token|signature|sig|credentials?|(?:credentials|secrets)\..+")
_BARE_TOKEN = re.compile(r"(?i)(?:^|[.-])token$(?<![a-z]-token)")
_HYPERPARAMETER = _ending_in(
    "(?:per|pad|padding|eos|eot|bos|unk|unknown|sep|cls|class|mask|start|end|stop|special|image|pool|pooling|prefix"
    "|first|last|next|min|max|(?:in|out)put|model)[_-]?(?:token|signature)"
)
_LEAST_POSSIBLE_LENGTH = 8
_NUMBERS = re.compile(r"[\[(]?(?:[-+]?[\d_]*\.?\d+(?:[eE][-+]?\d+)?[kKmM%]?(?:, ?|(?=[\])]|$)))+[\])]?")
# A switch, a marker such as `<|end|>` or `[CLS]`, an interpolation, or the name of the file that holds a credential.
_NO_CREDENTIAL = re.compile(r"(?i)true|false|none|null|\*\*\*|\$\{[^,]*\}|")
_MARKER_OR_FILE = re.compile(r"<.*>|\[[A-Z_]+\]|.*\.(?:json|ya?ml|txt|pem|ini)")
# In a command, these take no value: `--no-token`.
_SWITCH = re.compile(r"^-+(?:no|use|with|without)[_-]")

_NAME = r"(?<![\w.-])(?P<key>[\w.-]+)"
_PAIRS = (
    re.compile(rf"{_NAME}=(?P<value>[^&;\s'\"=?]+=*)(?![^&;\s'\"])"),
    re.compile(rf"{_NAME}['\"]?(?:=|: ?)(['\"])(?P<value>[^'\"\n]+)\2"),
    re.compile(r"(?i)(?P<key>authorization): ?(?:bearer|basic|token) (?P<value>[^\s'\"]+)"),
)
_URI_IN_TEXT = re.compile(r"(?<=://)(?:(?!://)\S)+")
_WHOLE_URI = re.compile(r"[\w+.-]+://(?P<rest>[^/\s:]*:[^@\n]* [^@\n]*@\S+)")  # with a space in its password
_HOST = re.compile(r"(?:localhost|\[[\da-f:]+\]|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:\d))(?::\d+)?(?![\w@:-])", re.I)
_HOST_AND_PORT = re.compile(r"[^/@:]*:\d+(?:[/?#\s]|$)")
# Alone before the `@`, a shorter word is a user's or a container's name, and a longer one an access token.
_LEAST_TOKEN_LENGTH = 20
# Replacing shorter values throughout a log would garble it.
_MIN_LENGTH = 6


def _is_secret(key: str, value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int) or _NO_CREDENTIAL.fullmatch(text := str(value)):
        return False
    if _CERTAIN.search(key):
        return True
    if not _POSSIBLE.search(key) or _HYPERPARAMETER.search(key):
        return False
    is_long = len(text) >= _LEAST_POSSIBLE_LENGTH or bool(_BARE_TOKEN.search(key))
    return is_long and not _NUMBERS.fullmatch(text) and not _MARKER_OR_FILE.fullmatch(text)


def _user_info(rest: str) -> str:
    """The credentials at the start of what follows `://`. People leave `/`, `@` and `#` in passwords unescaped."""
    ends = [at.start() for at in re.finditer("@", rest)]
    if not ends:
        return ""
    before_host = [end for end in ends if _HOST.match(rest, end + 1)]
    if not re.match(r"[^/:\[]*:", rest[: ends[-1]]):
        is_token = "/" not in rest[: ends[0]] and ends[0] >= _LEAST_TOKEN_LENGTH
        return rest[: ends[0]] if is_token else ""
    # In `host:8080/models/x@v2` the colon starts a port.
    if _HOST_AND_PORT.match(rest) and (
        not before_host or "." in rest.partition(":")[0] or rest.startswith("localhost")
    ):
        return ""
    return rest[: (before_host or ends)[-1]]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where a text holds credentials: in URIs, and as `token=X` or `"token": "X"`."""
    uris = [match.span() for match in _URI_IN_TEXT.finditer(text)]
    if whole := _WHOLE_URI.fullmatch(text):
        uris = [whole.span("rest")]
    for start, end in uris:
        if info := _user_info(text[start:end]):
            yield start, start + len(info)
    for pattern in _PAIRS:
        yield from (pair.span("value") for pair in pattern.finditer(text) if _is_secret(pair["key"], pair["value"]))


def _hide_text(text: str, known: Iterable[str]) -> str:
    pieces, shown_to = [], 0
    for start, end in sorted(_spans(text)):
        if start >= shown_to:
            pieces += [text[shown_to:start], HIDDEN]
        shown_to = max(shown_to, end)
    text = "".join(pieces) + text[shown_to:]
    for secret in known:
        # A password that is a plain word or number may be part of a longer one by chance.
        pattern = rf"(?<!\w)(?<!\d\.){re.escape(secret)}(?!\w|\.\d)" if _is_plain(secret) else re.escape(secret)
        text = re.sub(pattern, HIDDEN, text)
    return text


def _is_plain(secret: str) -> bool:
    return len(secret) < _LEAST_TOKEN_LENGTH and (secret.isalpha() or secret.isdigit())


def _credentials(words: list[str]) -> dict[int, str]:
    """The position and value of each credential in a command: `--api-key X`, `--api-key=X` or `token=X`."""
    credentials = {}
    for position, word in enumerate(words):
        before = words[position - 1] if position else ""
        key, _, value = word.partition("=")
        is_argument = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_argument and not _SWITCH.match(before) and _is_secret(before, word):
            credentials[position] = word
        elif _is_secret(key.lstrip("+"), value):
            credentials[position] = value
    return credentials


def hide_command(words: list[str], known: Iterable[str] = ()) -> str:
    """The command as it is typed in a shell, without its credentials."""
    shown = list(words)
    for position, value in _credentials(words).items():
        shown[position] = words[position].removesuffix(value) + HIDDEN
    return shlex.join(hide(shown, [secret for secret in known if not _is_plain(secret)]))


def hide(content: Any, known: Iterable[str] = (), key: str = "") -> Any:
    """A copy of text, or of JSON-like content, without secret keys' values, passwords in URIs or `known` values."""
    if isinstance(content, Mapping):
        return {name: hide(value, known, f"{key}.{name}") for name, value in content.items()}
    if isinstance(content, list | tuple):
        return [hide(item, known, key) for item in content]
    if _is_secret(key, content):
        return HIDDEN
    if not isinstance(content, str):
        return content
    if key.endswith(".command"):
        with contextlib.suppress(ValueError):  # other text under that name
            return hide_command(shlex.split(content), known)
    return _hide_text(content, known)


def hide_config(content: Any, known: Iterable[str]) -> Any:
    """As `hide`. But a value that happens to equal a password such as `postgres` or `123456` is no credential."""
    return hide(content, [secret for secret in known if not _is_plain(secret)])


def hidden_digest(config: Mapping[str, Any], known: Iterable[str]) -> str | None:
    """Tells apart configs that differ only in what is hidden. At 16 bits, it cannot confirm a guess at a password."""
    shown = hide_config(config, known)
    hidden = {key: show(value) for key, value in config.items() if show(value) != show(shown[key])}
    text = json.dumps(hidden, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, b"trainperf", 20_000, 2).hex() if hidden else None


def secrets_in(config: Mapping[str, Any]) -> list[str]:
    """The credentials in a flat config and in the environment, to be hidden wherever else they turn up."""
    words = shlex.split(config.get("command", ""))
    secrets = set(_credentials(words).values())
    for key, value in (*config.items(), *os.environ.items()):
        if key not in ("PWD", "OLDPWD"):
            secrets |= {str(item) for item in (value if isinstance(value, list) else [value]) if _is_secret(key, item)}
    texts = [*words, *map(str, config.values()), *(value for key, value in os.environ.items() if "://" in value)]
    for text in texts:
        secrets |= {text[start:end].split(":", 1)[-1] for start, end in _spans(text)}
    secrets |= {unquote(secret) for secret in secrets}
    return sorted((secret for secret in secrets if len(secret) >= _MIN_LENGTH), key=len, reverse=True)
