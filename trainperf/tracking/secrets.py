"""Hide credentials in commands, configs and messages. docs/results.md has the rules.

A value is shown only if nothing in its name or in its looks suggests a credential. Under a name that might be a
credential's, such as any that ends in `key` or `token`, only values that are known to be harmless are shown.
"""

import contextlib
import functools
import hmac
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from secrets import token_bytes
from typing import Any
from urllib.parse import quote, unquote

from trainperf._utils.files import cache_home
from trainperf._utils.fingerprint import digest
from trainperf._utils.values import format_value
from trainperf.tracking.random_strings import random_spans

HIDDEN = "***"
Span = tuple[int, int]

# These patterns are searched in a name's words, in lower case and joined by spaces.
_CREDENTIAL_NAME = re.compile(
    r"(?<!\bn )(?<!\bnum )"  # a count
    r"(?:password|passwd|\bpwd|\bpw|pass ?phrase|secret|authorization|webhook(?: url)?|cookies?|^pin|passcode"
    r"|(?:^|\b(?:db|pg|user|smtp|ftp|ssh|proxy|admin|root|sql) ?)pass"
    r"|(?:api|access|secret|private|account|auth|client|bearer|session|refresh) ?(?:keys?|token))$"
)
_SUSPECT_NAME = re.compile(
    r"(?:(?<!mon|tur|hot)key|token|session ?id"
    r"|\b(?:pass|auth|login|bearer|jwt|pat|otp|psk|mnemonic|sig|signature|salt|creds?|credentials?))"
    r"(?: (?:value|string|data|hex|base))?$"
    r"|\b(?:password|passwd|secrets?|credentials|api ?key) (?!(?:file|path|dir|env|var|name|id|type)$)"
)
# Words of the field. They make a suspect name harmless (`sort_key`, `pad_token`), and its value too (`key=val_loss`).
_FIELD_VOCABULARY = """
    per pad padding eos eot bos unk unknown sep cls class mask start end stop special blank null prefix suffix first
    last next min max mean sum avg best top input inputs output outputs model pool pooling attention placeholder
    initializer trigger modifier reg register distill dist patch sort group by order index id ids primary foreign join
    cache hash partition column col field row name label labels target targets image images img audio video text txt
    caption prompt question answer response content sentence feature features data dataset sample batch cond stage
    source src tgt split train val valid validation test eval monitor metric score loss acc accuracy reward obs action
    state dict ckpt checkpoint weight weights ema layer embedding logits hidden length bucket time step epoch seed rng
    prng query value forward backward low high band single multi one two default auto basic oauth x y
    arch config task exp experiment object word char subword serving
"""
_FIELD_WORDS = frozenset(_FIELD_VOCABULARY.split())
_NO_VALUE = re.compile(r"true|false|none|null|[01]|\*\*\*|\$\{[^,]*\}|\$[A-Z_]+|", re.I)
_NUMBER = r"[-+]?(?:\d{1,10}(?:_\d{3})*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?[km%]?"
_HARMLESS_VALUE = re.compile(
    rf"[\[(]?{_NUMBER}(?:, ?{_NUMBER})*[\])]?|\w{{1,2}}"
    r"|<.*>|\[[a-z_]+\]"  # a tokenizer's marker
    r"|(?-i:(?:~|\.\.?|/[a-z]+)/[\w./-]+|[a-z][\w.-]*/[\w./-]+\.[a-z]{2,7})"  # a path
    r"|[\w./-]+\.(?:json|ya?ml|txt|csv|pem|key|ini|env)",
    re.I,
)
# Flags that take no value, so that the next word is not theirs.
_SWITCH = re.compile(r"-+(?:no|without)[_-]")
_LOGIN_NAME = re.compile(r"^u$|\b(?:user|proxy)$")
# Letters, digits and a symbol that no path, glob, slice or model name has.
_PASSWORD_LOOKS = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])(?=.+[!#$^&])[\w!#$%^&*@+.?-]{8,}")

_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)"
_QUOTED = r"""(?P<quote>\\?['"])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n]))*+)(?P=quote)"""
# The value is in a lookahead, because it may hold further pairs.
_PAIRS = (
    # name=value, name: value, "name": "value"
    re.compile(
        rf"""{_NAME}\\?['"]?(?P<separator>=|: ?| = )(?=(?:(?i:bearer|basic|token) )?"""
        rf"""(?:{_QUOTED}|(?P<bare>\[[^\]\n]{{1,999}}\]|(?:(?!,\s|,[\w.]+[=:]|[}}\])]+(?:[,\s]|$))[^\s&;'"]){{1,999}})))"""
    ),
    # --flag value, also as Python prints a list of arguments
    re.compile(rf"""(?=-){_NAME}(?P<separator> +|['"], )(?=(?!['"]?--)(?:{_QUOTED}|(?P<bare>[^\s;|'"]+)))"""),
)
_URI_IN_TEXT = re.compile(r"(?<=://)(?:(?!://)\S)+")
_URI_WITH_SPACE = re.compile(r"[\w+.-]+://(?P<rest>[^/\s:]*:[^@\n]* [^@\n]*@\S+)")
_BARE_LOGIN = re.compile(r"[\w.-]+:(?P<password>[^\s/]+)@[a-z][\w-]*(?:\.[a-z][\w-]*)+(?:[:/]\S*)?", re.I)
_HOST = re.compile(r"(?:localhost|\[[\da-f:]+\]|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:\d))(?::\d+)?(?![\w@:-])", re.I)
_HOST_AND_PORT = re.compile(r"[^/@:]*:\d+(?:[/?#\s]|$)")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)", re.S)
# A shorter word may be a user's name or a dictionary word, and a longer one is a token.
_MIN_TOKEN_LENGTH = 20
# Replacing shorter values throughout a log would garble it.
_MIN_KNOWN_LENGTH = 6
_MAX_NESTED_PAIRS = 10


def hide(content: Any, known: Iterable[str] = ()) -> Any:
    """A copy of a message, a list of messages or a config, without credentials and without the `known` values.

    Messages keep hexadecimal strings, since they name runs and commits.
    """
    if isinstance(content, Mapping):
        return _hide_value("", content, list(known))
    if isinstance(content, list | tuple):
        return [hide(item, known) for item in content]
    if not isinstance(content, str):
        return content
    return _replace(content, [*_named_spans(content), *random_spans(content, hex_is_harmless=True)], known)


def hide_config(config: Mapping[str, Any], known: Iterable[str] = ()) -> dict[str, Any]:
    """As `hide`, but a value that happens to equal a password such as `postgres` or `123456` is shown."""
    return hide(config, [secret for secret in known if not _is_plain(secret)])


def hide_command(words: list[str], known: Iterable[str] = ()) -> str:
    """The command as it is typed in a shell, without its credentials."""
    known = [secret for secret in known if not _is_plain(secret)]
    return shlex.join(_replace(word, spans, known) for word, spans in _command_spans(words))


def hide_named(text: str, known: Iterable[str] = ()) -> str:
    """As `hide`, but not by looks: for a private log or a server's address, whose generated names are needed."""
    return _replace(text, _named_spans(text), known)


def secrets_in(config: Mapping[str, Any]) -> list[str]:
    """The credentials in a config and in the environment, longest first, to be hidden wherever else they turn up."""
    found = set(_hidden_parts("", config))
    for name, value in os.environ.items():
        is_secret = name not in ("PWD", "OLDPWD") and _is_secret(name, value)
        found |= {value} if is_secret else {value[start:end] for start, end in _login_spans(value)}
    found |= {secret.partition(":")[2] for secret in found}  # the password of a login
    found |= {part for secret in found for part in secret.split("/") if len(part) >= _MIN_TOKEN_LENGTH}
    found |= {spelling for s in found for spelling in (unquote(s), quote(s, errors="replace"), repr(s)[1:-1])}
    return sorted((secret for secret in found if len(secret) >= _MIN_KNOWN_LENGTH), key=len, reverse=True)


def hidden_digests(config: Mapping[str, Any], known: Iterable[str] = ()) -> dict[str, str]:
    """A keyed digest of the config's hidden values, under the name of its key. Empty if nothing is hidden.

    The key never leaves this machine, so the digest cannot confirm a guess at a password.
    """
    shown = hide_config(config, known)
    hidden = {
        name: format_value(value) for name, value in config.items() if format_value(value) != format_value(shown[name])
    }
    if not hidden:
        return {}
    key = _digest_key()
    return {digest(key.hex())[:8]: hmac.digest(key, json.dumps(hidden, sort_keys=True).encode(), "sha256").hex()[:16]}


@functools.cache
def _new_key() -> bytes:
    return token_bytes(32)


def _digest_key() -> bytes:
    path = cache_home() / f"digest-key-{os.getuid()}"
    with contextlib.suppress(OSError):  # it exists, or the cache cannot be written
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(_new_key())
    with contextlib.suppress(OSError):
        return path.read_bytes() or _new_key()
    return _new_key()


def _hide_value(name: str, value: Any, known: list[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _hide_value(f"{name}.{key}", item, known) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_value(item_name, item, known) for item_name, item in _named_items(name, value)]
    if words := _as_command(name, value):
        return hide_command(words, known)
    shown = _replace(text := format_value(value), _value_spans(name, text), known if isinstance(value, str) else ())
    return value if shown == text else shown


def _hidden_parts(name: str, value: Any) -> Iterator[str]:
    """What `_hide_value` takes out."""
    if isinstance(value, Mapping):
        yield from (part for key, item in value.items() for part in _hidden_parts(f"{name}.{key}", item))
    elif isinstance(value, list | tuple):
        yield from (part for item_name, item in _named_items(name, value) for part in _hidden_parts(item_name, item))
    else:
        words, text = _as_command(name, value), format_value(value)
        for word, spans in _command_spans(words) if words else [(text, _value_spans(name, text))]:
            yield from (word[start:end] for start, end in spans)


def _as_command(name: str, value: Any) -> list[str]:
    if name.endswith(".command") and isinstance(value, str):
        with contextlib.suppress(ValueError):  # other text under that name
            return shlex.split(value)
    return []


def _named_items(name: str, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each item of a list with its name: the list's, or that of a flag or a key such as `DB.PASSWORD` before it."""
    before = ""
    for item in items:
        text = item if isinstance(item, str) else ""
        is_name = re.fullmatch(r"-[\w.-]+|\w+(?:\.\w+)+|password", before) and not _SWITCH.match(before)
        yield before if is_name and not re.match(r"--|-\w$", text) else name, item
        before = text


def _command_spans(words: list[str]) -> Iterator[tuple[str, list[Span]]]:
    return ((word, _value_spans(name, word)) for name, word in _named_items("", words))


@functools.lru_cache(maxsize=4096)
def _value_spans(name: str, value: str) -> list[Span]:
    """What to hide of one whole value: a word of a command, or the value of a config's key."""
    if _is_secret(name, value):
        return [(0, len(value))]
    # In a word of its own, `name=value` has no end but the word's. Connection strings and shell lines hold several.
    pair = re.match(r"[+~]*([\w.@/-]+)=(?=[^=])", value)
    has_several = not value.startswith("-") and re.search(r"[; ][\w.]++=| python| -", value)
    if pair and not has_several and value.count("=") < _MAX_NESTED_PAIRS:
        inner = _value_spans(pair[1], value[pair.end() :])
        return [*random_spans(pair[0][:-1]), *((pair.end() + start, pair.end() + end) for start, end in inner)]
    if _PASSWORD_LOOKS.fullmatch(value):
        return [(0, len(value))]
    spans = [*_named_spans(value), *random_spans(value, name)]
    if login := _BARE_LOGIN.fullmatch(value):
        spans.append(login.span("password"))
    return spans


def _named_spans(text: str) -> Iterator[Span]:
    """Where running text holds credentials that their name or their place gives away."""
    yield from _login_spans(text)
    yield from (key.span() for key in _PRIVATE_KEY.finditer(text))
    for pair in (pair for pattern in _PAIRS for pair in pattern.finditer(text)):
        group = "quoted" if pair["quote"] else "bare"
        # Sentences have this form too, as in "Missing key: fc1.weight".
        is_prose = pair["separator"] == ": " and group == "bare" and pair["name"].isalpha()
        if is_prose and not _CREDENTIAL_NAME.search(_words(pair["name"])):
            continue
        if not _SWITCH.match(pair["name"]) and _is_secret(pair["name"], pair[group]):
            yield pair.span(group)


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _NO_VALUE.fullmatch(value):
        return False
    if _CREDENTIAL_NAME.search(words) or _CREDENTIAL_NAME.search(_words(name.rpartition(".")[2])):
        return True
    if _LOGIN_NAME.search(words):
        return bool(re.fullmatch(r"[\w.@-]+:(?!//|\d{1,5}$)\S+", value))
    if not _SUSPECT_NAME.search(words) or _HARMLESS_VALUE.fullmatch(value):
        return False
    *qualifiers, _ = _words(name.rpartition(".")[2]).split() or [""]
    if qualifiers and qualifiers[-1] in _FIELD_WORDS:
        return False
    value_words = _words(value).split()
    return not (value_words and _FIELD_WORDS.issuperset(value_words) and not re.search(r"\d\d", value))


def _login_spans(text: str) -> Iterator[Span]:
    whole = _URI_WITH_SPACE.fullmatch(text)
    for start, end in [whole.span("rest")] if whole else [uri.span() for uri in _URI_IN_TEXT.finditer(text)]:
        if login := _login(text[start:end]):
            yield start, start + len(login)


def _login(rest: str) -> str:
    """The credentials at the start of what follows `://`. People leave `/`, `@` and `#` in passwords unescaped."""
    ends = [at.start() for at in re.finditer("@", rest)]
    if not ends:
        return ""
    if not re.match(r"[^/:\[]*:", rest[: ends[-1]]):
        is_token = "/" not in rest[: ends[0]] and ends[0] >= _MIN_TOKEN_LENGTH
        return rest[: ends[0]] if is_token else ""
    before_host = [end for end in ends if _HOST.match(rest, end + 1)]
    # In `host:8080/models/x@v2` the colon starts a port.
    starts_with_host = not before_host or "." in rest.partition(":")[0] or rest.startswith("localhost")
    if _HOST_AND_PORT.match(rest) and starts_with_host:
        return ""
    return rest[: (before_host or ends)[-1]]


def _replace(text: str, spans: Iterable[Span], known: Iterable[str]) -> str:
    pieces, shown_to = [], 0
    for start, end in sorted(spans):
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
    return len(secret) < _MIN_TOKEN_LENGTH and (secret.isalpha() or secret.isdigit())
