"""Find generated strings, such as API keys, among words, numbers, model names and paths.

Character entropy cannot: `google-bert/bert-base-uncased` scores as high as a key of its length. A key gives itself
away by how often neighbouring characters are a pair that words do not have.
"""

import itertools
import re
from collections.abc import Iterator

# The letters that usually follow each letter. These pairs are 96% of those in the vocabulary of torch, timm and
# Python's docs, and 40% of those in random letters.
_FOLLOWERS = (
    "a:bcdfgiklmnprstuvxy b:aeilorsuy c:acehiklorstu d:adeilorsu e:abcdefgilmnopqrstvwxy f:aefilortu g:aeghilnorsu "
    "h:aeiortu i:abcdefglmnoprstvxz j:e k:eis l:adeilmostuy m:abeimopsu n:acdefgiklnopstuv o:abcdefgiklmnoprstuvw "
    "p:aehiloprstuy q:u r:acdefgiklmnoprstuvy s:acefhiklmopstuwy t:acehilmorstuy u:abcdegilmnprst v:aeio w:aehinor "
    "x:ceipt y:ept z:ae"
)
_USUAL_PAIRS = {entry[0] + follower for entry in _FOLLOWERS.split() for follower in entry[2:]}

_CANDIDATE = re.compile(r"[\w+/.~%-]{10,}(?:=+(?![^\s,;&'\"\]}]))?", re.ASCII)
_HEX = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?<![\da-f])(?=\d*+[a-f])[\da-f]{16,}", re.I)
# The digits and the `e` of 3.0000000000000004e-05, which would pass for hexadecimal.
_MANTISSA = re.compile(r"(?<=\d\.)\d+[eE](?=[-+]\d)")
# What stands before a hexadecimal string that names a commit, a checksum or a run.
_BEFORE_DIGEST = re.compile(
    r"(?:(?:commit|revision|(?<![a-z])(?:rev|ref|sha\d*|md5|hash|checksum|digest|version|resume|run|run[_-]?id))"
    r"""["']?[=: ]+["']?|@)$""",
    re.I,
)
# These are keys whatever follows the prefix.
_VENDOR_KEY = re.compile(
    r"(?<![^/])(?:(?:hf|gh[pousr]|github_pat|gsk|r8|npm|wandb_v1|[sr]k_live|[sr]k_test)_[a-zA-Z\d]{20}"
    r"|(?:sk|glpat|xox[a-z]|pypi|tskey)-(?=[\w-]*\d)[\w-]{16}|sk-[a-zA-Z]{20}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30}|eyJ[\w-]{8,}\.)"
)
_PLAIN_FOLDER = re.compile(r"(?:^|/)[.~]*[A-Z]?[a-z]{3}[a-z\d_.-]*+/")
# Parts of names that are dense with digits: hyperparameters as in `bs32lr1e4`, sizes, timestamps and URL escapes.
_DENSE_PART = re.compile(
    r"(?<![a-z])(?:lr|bs|wd|ep|epochs?|seed|fold|dim|[bf]p?|bf)\d+(?:e\d+)?(?=[a-z]{2}|$)|(?<!\d)\d++(?:x\d+)+|\d{8}T\d{4,6}Z?"
)
_RUN = re.compile(r"[a-zA-Z\d]+")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def random_spans(text: str, name: str = "", hex_is_harmless: bool = False) -> Iterator[tuple[int, int]]:
    """Where the text holds a generated string, less the ordinary components of a path or a URL.

    `name` is the flag or key whose value the text is.
    """
    for candidate in _CANDIDATE.finditer(text):
        word, before = candidate[0], f"{name}={text[max(0, candidate.start() - 20) : candidate.start()]}"
        is_url = word.startswith("//") and before.endswith(("http:", "https:"))
        is_path = not is_url and bool(_PLAIN_FOLDER.search(word))
        # Hexadecimal names in a path are run ids, commits and checksums. In a URL they may grant access.
        is_commit = is_url and re.search(r"/(?:resolve|blob|tree|commit|raw|archive)/", word)
        word = _MANTISSA.sub(lambda match: "0" * len(match[0]), word)
        if hex_is_harmless or is_path or is_commit or _BEFORE_DIGEST.search(before):
            word = _HEX.sub(lambda match: "0" * len(match[0]), word)
        if not _looks_random(word, is_path):
            continue
        components = list(re.finditer(r"[^/]+", word))
        suspects = [part for part in components if not _is_ordinary(part[0])] or components
        yield candidate.start() + suspects[0].start(), candidate.start() + suspects[-1].end()


def _looks_random(word: str, is_path: bool) -> bool:
    if _VENDOR_KEY.search(word) or _HEX.search(word):
        return True
    runs = _RUN.findall(re.sub(r"%[\dA-F]{2}", "-", word))
    scores = [(_odd_pairs(run), len(run)) for run in runs if len(run) >= 5]
    # A path may hold the name of a temporary folder: up to ten random characters, after a prefix.
    if is_path:
        return any(odd >= 11 and odd >= 0.4 * length for odd, length in scores)
    if any(odd >= 6 and odd >= _least_odd_share(length) * length for odd, length in scores):
        return True
    # Separators are part of base 64, so they may cut a key into runs that are each too short to judge.
    odd, length = sum(odd for odd, _ in scores), sum(length for _, length in scores)
    return odd >= 10 and odd >= 0.45 * length


def _least_odd_share(length: int) -> float:
    """A short name is easily dense with abbreviations and digits. A long one is made of words."""
    return 0.25 if length >= 32 else 0.35 if length >= 16 else 0.5


def _is_ordinary(component: str) -> bool:
    is_lower_case = component[1:] == component[1:].lower() and len(component) > 2
    return is_lower_case and not _looks_random(component, is_path=False) and "+" not in component


def _odd_pairs(run: str) -> int:
    """Neighbouring letters that words do not have, and changes of case or to digits that start no capitalized word."""
    odd = 0
    for part in _DENSE_PART.split(run):
        syllables = _SYLLABLE.findall(part)
        odd += sum(not (syllable.istitle() and len(syllable) > 2) for syllable in syllables[1:])
        for letters in filter(str.isalpha, syllables):
            odd += sum(first + second not in _USUAL_PAIRS for first, second in itertools.pairwise(letters.lower()))
    return odd
