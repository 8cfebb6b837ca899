"""How `tune` ranks the candidates in a race, and credits each setting with its gain."""

import math
from dataclasses import dataclass

from trainperf.analysis.space import Changes

# After each round: how far a candidate's score may be behind the leader's. One round alone can stray by 15%.
MARGINS = (0.2, 0.11, 0.07, 0.05, 0.03, 0)
# A change must make the run this much faster to be adopted. One with a risk of its own must do more.
LEAST_GAIN, LEAST_RISKY_GAIN = 1.025, 1.07
# Gains that differ by less than this share are not told apart.
NOISE = 0.04
# Two surveys are not side by side. Times that they give count as equal within the first factor, and settle a
# contest without a race beyond the second.
SURVEY_NOISE, BEYOND_DOUBT = 1.15, 1.4


@dataclass(kw_only=True)
class Added:
    """What some settings are worth in the whole run. `gain` is a factor, from the search's short rounds."""

    settings: Changes
    gain: float | None = None
    memory: float | None = None  # the peak, as a factor


@dataclass(frozen=True)
class Cost:
    """Seconds of the user's run that settings can change."""

    steps: float
    chores: float = 0.0  # validation, and the start and end of each epoch
    setup: float = 0.0  # compiling, and filling a cache


def gain_over(reference: Cost, step_gain: float, chores: float, setup: float) -> float:
    """How many times shorter the run becomes with faster steps, and with other chores and set-up."""
    if reference.chores / SURVEY_NOISE < chores < reference.chores * SURVEY_NOISE:
        chores = reference.chores
    before = reference.steps + reference.chores + reference.setup
    return before / (reference.steps / step_gain + chores + setup)


def with_step(steps: list[Added], before: Changes, after: Changes, gain: float | None, memory: float) -> list[Added]:
    """`steps` led to the settings `before`. A setting that changes again takes over its earlier value's credit."""
    moved = {key for key in before | after if before.get(key) != after.get(key)}
    replaced = [step for step in steps if moved & step.settings.keys()]
    moved = moved.union(*(step.settings for step in replaced))
    remaining = [step for step in steps if step not in replaced]
    settings = {key: value for key, value in after.items() if key in moved}
    if not settings:
        return remaining
    if gain:
        gain *= math.prod(step.gain or 1 for step in replaced)
    memory *= math.prod(step.memory or 1 for step in replaced)
    return [*remaining, Added(settings=settings, gain=gain, memory=memory or None)]


def apportioned(steps: list[Added], singles: list[Added], kept: Changes) -> list[Added]:
    """Settings that came together, each with what taking it away has cost. Only those in `kept` are listed."""
    keys = {key for single in singles for key in single.settings}
    untouched = [step for step in steps if not keys & step.settings.keys()]
    measured = sorted((s for s in singles if s.settings.items() <= kept.items()), key=lambda s: -(s.gain or 0))
    credited = {key for step in (*measured, *untouched) for key in step.settings}
    rest = {key: value for key, value in kept.items() if key not in credited}
    return [*measured, *untouched, *([Added(settings=rest)] if rest else [])]
