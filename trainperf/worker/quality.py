"""Find the quality metric among what a module logs in validation."""

import re
from collections.abc import Collection

from trainperf import metrics
from trainperf.errors import ConfigError, did_you_mean

_PREFIXES = r"(?:(?:val|valid|validation|eval|dev)[/_ .-]?)?"
_SUFFIXES = r"(?:[/_](?:val|valid|validation|epoch))?(?:/dataloader_idx_0)?"
_PLAIN = {metrics.VAL_ACCURACY: r"(?:acc|accuracy)(?:[@_]?(?:top)?1)?|top1", metrics.VAL_LOSS: r"loss"}
_LOWER_IS_BETTER = {
    "loss",
    "error",
    "err",
    "mse",
    "mae",
    "rmse",
    "mape",
    "nll",
    "perplexity",
    "ppl",
    "wer",
    "cer",
    "fid",
}


def plain_names(logged: Collection[str]) -> dict[str, str]:
    """For `val/accuracy` and `val/loss`, the name under which the module logs each."""
    found = {}
    for usual, pattern in _PLAIN.items():
        matches = [name for name in logged if re.fullmatch(f"{_PREFIXES}(?:{pattern}){_SUFFIXES}", name.lower())]
        if matches:
            found[usual] = usual if usual in matches else matches[0]
    return found


def choose_metric(logged: Collection[str], named: str | None) -> str | None:
    if named is None:
        return next((usual for usual in _PLAIN if usual in logged), None)
    if named not in logged:
        known = ", ".join(sorted(logged)) or "nothing"
        raise ConfigError(
            f"recipe.metric={named} is not logged in validation, which logs {known}.{did_you_mean(named, logged)}"
        )
    return named


def goal_of(metric: str) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
    return "min" if _LOWER_IS_BETTER.intersection(words) else "max"
