"""Find the quality metric among what a project logs in validation, and which way is better."""

import itertools
import math
import re
from collections.abc import Callable, Collection

from trainperf.errors import ConfigError, Diverged, did_you_mean
from trainperf.records import metrics
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import Recipe, Result
from trainperf.worker.recorder import rounded

_PREFIXES = r"(?:(?:val|valid|validation|eval|dev)[/_ .-]?)?"
_SUFFIXES = r"(?:[/_](?:val|valid|validation|epoch))?(?:/dataloader_idx_0)?"
_PLAIN = {metrics.VAL_ACCURACY: r"(?:acc|accuracy)(?:[@_]?(?:top)?1)?|top1", metrics.VAL_LOSS: r"loss"}
_LARGEST_SHARE = 1.0001  # a mean over batches can round to just above 1
# One batch's loss is noisy, so the training loss counts as its mean over a part of the run.
_CURVE_POINTS, _LEAST_STEPS_IN_A_POINT = 10, 10
# The only words that settle a direction. They are documented, so the lists can grow but not shrink.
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
_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|f1|map)(?![a-z])", re.IGNORECASE)


def add_quality(
    result: Result,
    recipe: Recipe,
    history: list[dict[str, float]],
    monitored: Collection[str],
    declared_goal: Callable[[str], str | None],
) -> None:
    """`history` has each validation's figures. `monitored` names those by which the project keeps its best model."""
    if not history:
        choose_metric([], recipe.metric)
        return
    logged_as = plain_names(history[-1])
    history = [figures | {usual: figures[name] for usual, name in plain_names(figures).items()} for figures in history]
    result.logs_percent = any(figures.get(metrics.VAL_ACCURACY, 0) > _LARGEST_SHARE for figures in history)
    if result.logs_percent:
        for figures in (figures for figures in history if metrics.VAL_ACCURACY in figures):
            figures[metrics.VAL_ACCURACY] /= 100
    last = {key: value for key, value in history[-1].items() if not key.startswith("_")}
    if not math.isfinite(last.get(metrics.VAL_LOSS, 0)):
        raise Diverged(f"The validation loss is {last[metrics.VAL_LOSS]}. Try a lower learning rate, or fp32.")
    result.metrics |= rounded(last)
    result.metric = metric = choose_metric(last, recipe.metric, monitored)
    if not metric:
        if last:
            text = f"No quality metric was found among {', '.join(last)}. Name one with recipe.metric."
            result.notes.append(Note(text, NoteKind.NOT_MEASURED))
        return
    points = ([figures["_samples"], figures["_seconds"], figures.get(metric, math.nan)] for figures in history)
    result.curve = [[float(f"{value:.7g}") for value in point] for point in points if math.isfinite(point[2])]
    name = logged_as.get(metric, metric)
    result.goal = recipe.goal or declared_goal(name) or goal_of(metric)
    if not result.goal:
        result.notes.append(f"It is not known whether a higher {metric} is better. Give recipe.goal=max or min.")
    elif not recipe.goal and goal_of(metric) not in (None, result.goal):
        result.notes.append(f"The project's own goal for {name} is {result.goal}. If that is wrong, give recipe.goal.")


def add_training_loss(result: Result, recipe: Recipe, logs: list[tuple[int, float, int, float]]) -> None:
    """For a loop whose validation cannot be seen. `logs` have the steps, mean loss, samples and seconds at each."""
    if recipe.metric not in (None, metrics.TRAIN_LOSS):
        raise ConfigError(f"recipe.metric={recipe.metric} cannot be seen in this loop. Its metric is its train/loss.")
    parts: dict[float, list[tuple[float, ...]]] = {}
    for (before, *_), (steps, loss, samples, seconds) in itertools.pairwise([(0,), *logs]):
        part = _CURVE_POINTS * (logs[-1][0] - steps) // max(logs[-1][0], _CURVE_POINTS * _LEAST_STEPS_IN_A_POINT)
        parts.setdefault(part, []).append((max(1, steps - before), loss, samples, seconds))
    for rows in parts.values():
        mean = sum(steps * loss for steps, loss, *_ in rows) / sum(steps for steps, *_ in rows)
        result.curve.append([float(f"{value:.7g}") for value in (*rows[-1][2:], mean)])
    if result.curve:
        result.metric, result.goal = metrics.TRAIN_LOSS, "min"
        result.metrics[metrics.TRAIN_LOSS] = result.curve[-1][2]


def plain_names(logged: Collection[str]) -> dict[str, str]:
    """For `val/accuracy` and `val/loss`, the name under which the module logs each."""
    names = {}
    for usual, pattern in _PLAIN.items():
        matches = [name for name in logged if re.fullmatch(f"{_PREFIXES}(?:{pattern}){_SUFFIXES}", name.lower())]
        if matches:
            names[usual] = usual if usual in matches else matches[0]
    return names


def choose_metric(logged: Collection[str], named: str | None, monitored: Collection[str] = ()) -> str | None:
    if named is None:
        return next((name for name in (*_PLAIN, *monitored) if name in logged), None)
    if named not in logged:
        known = ", ".join(sorted(logged)) or "nothing"
        raise ConfigError(
            f"recipe.metric={named} is not logged in validation, which logs {known}.{did_you_mean(named, logged)}"
        )
    return named


def goal_of(metric: str) -> str | None:
    """From the name alone."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
    if _LOWER_IS_BETTER.intersection(words):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(metric) else None


def bare_name(name: str) -> str:
    """Without the words that only say that it comes from validation."""
    return re.sub(f"^{_PREFIXES}|{_SUFFIXES}$", "", name.lower())
