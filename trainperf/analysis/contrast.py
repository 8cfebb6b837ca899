"""What sets one run apart from another: its workload, what it asked for, and what really ran."""

from trainperf.settings import DEFAULTS
from trainperf.trial import Result
from trainperf.values import show

_NOT_WORKLOAD = (*DEFAULTS, "seed", "memory_budget")


def workload(result: Result) -> dict[str, str]:
    """What is trained, as opposed to how."""
    return {key: show(value) for key, value in result.config.items() if key not in _NOT_WORKLOAD}


def shown_workload(result: Result) -> dict[str, str]:
    return {key: value for key, value in workload(result).items() if value != "null"}


def shown_applied(result: Result) -> dict[str, str]:
    """A setting that is newer than the result was at its default."""
    return {key: show(result.applied.get(key, default)) for key, default in DEFAULTS.items()}


def overrides_from(baseline: Result, result: Result) -> list[str]:
    """What to add to the baseline's command line to get these settings."""
    asked_before, asked = baseline.asked, result.asked
    ran_before, ran = shown_applied(baseline), shown_applied(result)
    overrides = []
    for key, default in DEFAULTS.items():
        before, value, shown_default = asked_before.get(key), asked.get(key), show(default)
        restates_default = {before, value} == {None, shown_default}
        ran_alike = ran[key] == ran_before[key]
        if before == value or (ran_alike and restates_default):
            continue
        if key in result.no_effect and (ran_alike or before is None):
            continue
        if value is None:  # left to the project, whose own choice need not be the default
            value = shown_default if ran[key] == shown_default else "null"
        overrides.append(f"{key}={value}")
    return overrides


def can_differ(baseline: Result, result: Result) -> bool:
    """False where the two asked for different settings, and still ran alike."""
    asked_otherwise = result.asked != baseline.asked or result.no_effect.keys() != baseline.no_effect.keys()
    ran_alike = shown_applied(result) == shown_applied(baseline) and not differences(baseline, result)
    return not (asked_otherwise and ran_alike)


def differences(baseline: Result, result: Result) -> list[str]:
    """How a run differs from the baseline in anything but its settings."""
    sentences = [
        *_difference("workload", workload(baseline), workload(result)),
        *_difference("libraries", baseline.versions, result.versions),
    ]
    if result.hardware != baseline.hardware:
        sentences.append(f"Other hardware than the baseline: {result.hardware} against {baseline.hardware}.")
    return sentences


def _difference(what: str, baseline: dict[str, str], other: dict[str, str]) -> list[str]:
    keys = [key for key in baseline | other if baseline.get(key) != other.get(key)]
    # Where the recipe or the data differs, its own keys need no mention.
    keys = [key for key in keys if "." not in key or key.partition(".")[0] not in keys]
    listed = ", ".join(f"{key} {other.get(key, 'unset')} against {baseline.get(key, 'unset')}" for key in keys)
    return [f"Other {what} than the baseline: {listed}."] if keys else []


def remarks(result: Result) -> list[str]:
    return [f"{key} has no effect: {why}." for key, why in result.no_effect.items()] + result.notes
