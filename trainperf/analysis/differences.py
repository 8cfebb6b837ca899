"""How one run differs from another: in its workload, the settings that it asked for, and those that were applied."""

from collections import defaultdict
from typing import Any

from trainperf._utils.values import format_value
from trainperf.analysis.shapes import shape_difference
from trainperf.records.trial import Result
from trainperf.settings import DEFAULTS

_NOT_WORKLOAD = (*DEFAULTS, "seed", "memory_budget")
# Keys that 0.1.0 lacked, at the values that it trained with, so that its stored runs are still the same workload.
_RECIPES_BEFORE = ("convnet", "resnet", "vit")
_OFF_BEFORE = ("recipe.pretrained", "recipe.freeze_backbone", "recipe.label_smoothing", "recipe.mixup", "recipe.ema")
_BATCH_SIZES_BEFORE = {"digits": 64, "fashion_mnist": 128, "cifar10": 128, "image_folder": 32, "text": 16}
_INPUT_KINDS = ("code", "data", "hidden")


def workload(result: Result) -> dict[str, str]:
    """What is trained, as opposed to how."""
    shown = {key: format_value(value) for key, value in result.config.items() if key not in _NOT_WORKLOAD}
    off = [key for key in _OFF_BEFORE if shown.get("recipe") in _RECIPES_BEFORE]
    implied = {(key, value) for key in off for value in ("false", "0.0")}
    implied.add(("data.batch_size", str(_BATCH_SIZES_BEFORE.get(shown.get("data", "")))))
    shown = {key: value for key, value in shown.items() if (key, value) not in implied}
    # A null key equals one that an older run lacks, unless it is the user's own argument, whose default is unknown.
    return {key: value for key, value in shown.items() if value != "null" or key.startswith("recipe.args.")}


def measured_on(result: Result) -> dict[str, Any]:
    """The fields of a Report that say what was measured, and where."""
    shown = {key: value for key, value in workload(result).items() if value != "null"}
    return {"workload": shown, "hardware": result.hardware, "versions": result.versions}


def changed_inputs(baseline: Result, result: Result) -> list[str]:
    """Which of `code`, `data` and `hidden` differ."""
    return [kind for kind in _INPUT_KINDS if result.changed_inputs(baseline, kind)]


def is_other_workload(baseline: Result, result: Result) -> bool:
    """Whether a speedup would mislead. A code edit alone keeps it; with a setting too, neither can be credited."""
    changed = changed_inputs(baseline, result)
    is_edit_alone = changed == ["code"] and result.asked == baseline.asked
    is_other = workload(result) != workload(baseline) or shape_difference(baseline, result)
    return bool(is_other or (changed and not is_edit_alone))


def has_other_shapes(baseline: Result, result: Result) -> bool:
    """The test for `bench` and the gates, whose purpose may be to time a change of code or arguments."""
    if baseline.shapes and result.shapes:
        return shape_difference(baseline, result) is not None
    return workload(result) != workload(baseline)


def is_other_bench_workload(baseline: Result, result: Result) -> bool:
    """One `bench` has one environment, so candidates that differ only in settings train the same."""
    return workload(result) != workload(baseline) and has_other_shapes(baseline, result)


def shown_applied(result: Result) -> dict[str, str]:
    """The applied settings as text. One that did not exist when the result was stored has its default."""
    return {key: format_value(result.applied.get(key, default)) for key, default in DEFAULTS.items()}


def overrides_from(baseline: Result, result: Result) -> list[str]:
    """What to add to the baseline's command line to get these settings."""
    asked_before, asked = baseline.asked, result.asked
    ran_before, ran = shown_applied(baseline), shown_applied(result)
    overrides = []
    for key, default in DEFAULTS.items():
        before, value, shown_default = asked_before.get(key), asked.get(key), format_value(default)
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
    """False if the two asked for different settings but the same ones were applied."""
    asked_otherwise = result.asked != baseline.asked or result.no_effect.keys() != baseline.no_effect.keys()
    ran_alike = shown_applied(result) == shown_applied(baseline) and not differences(baseline, result)
    return not (asked_otherwise and ran_alike)


def differences(baseline: Result, result: Result) -> list[str]:
    """How a run differs from the baseline in anything but its settings."""
    sentences = [
        *_difference("workload", workload(baseline), workload(result)),
        *_difference("libraries", baseline.versions, result.versions),
    ]
    if shapes := shape_difference(baseline, result):
        sentences.append(f"Another workload than the baseline's ran: {shapes}.")
    for kind in ("code", "data"):
        if names := result.changed_inputs(baseline, kind):
            sentences.append(f"Against the baseline, the {kind} differs: {', '.join(names)}.")
    if result.changed_inputs(baseline, "hidden"):
        sentences.append("Against the baseline, a hidden value (***) differs.")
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


class Versions:
    """Numbers the versions of the code, the data and the shapes among runs, in the order in which they turn up."""

    def __init__(self) -> None:
        self._known: dict[object, list[dict[str, str]]] = defaultdict(list)
        # For each workload and version of its inputs, the first run with each set of shapes.
        self._first_runs: dict[object, list[Result]] = defaultdict(list)

    def of(self, run: Result) -> dict[str, str]:
        """As config keys, such as `code_version=2`. The first version of each workload needs no name."""
        names = {}
        for kind in _INPUT_KINDS:
            versions, digests = self._known[kind, frozenset(workload(run).items())], run.inputs.get(kind, {})
            # Only files that both recorded are compared, so a run without digests joins the first version.
            fitting = (i for i, known in enumerate(versions) if known | digests == digests | known)
            if (number := next(fitting, len(versions))) == len(versions):
                versions.append({})
            versions[number] |= digests
            if number:
                names[f"{kind}_version"] = str(number + 1)
        if run.shapes:
            firsts = self._first_runs[frozenset((workload(run) | names).items())]
            alike = (i for i, first in enumerate(firsts) if not shape_difference(first, run))
            if (number := next(alike, len(firsts))) == len(firsts):
                firsts.append(run)
            if number:
                names["shapes_version"] = str(number + 1)
        return names
