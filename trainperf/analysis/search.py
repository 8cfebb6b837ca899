"""How `tune` ranks the candidates in a race, and credits each setting with its gain."""

import math
from dataclasses import dataclass

from trainperf.analysis.space import Changes

# By how much one round on fresh processes strays.
ROUND_NOISE = 0.07
# The speedup that a change needs to be adopted, and the larger one that a risky change needs.
MIN_GAIN, MIN_RISKY_GAIN = 1.025, 1.07
# Gains that differ by less than this share are not told apart.
NOISE = 0.04
# Surveys run one after another, so they are noisy. Their times count as equal within the first factor. Beyond the
# second, they and a prediction decide without a round.
SURVEY_NOISE, SURVEY_DECISIVE = 1.15, 1.4


@dataclass(kw_only=True)
class Contribution:
    """What some settings contribute to the whole run. `gain` is a speedup, from the search's short rounds."""

    settings: Changes
    gain: float | None = None
    memory: float | None = None  # the peak, as a factor


@dataclass(frozen=True)
class RunCost:
    """Seconds of the user's run that settings can change."""

    steps: float
    between_steps: float = 0.0  # validation, and the start and end of each epoch
    setup: float = 0.0  # compiling, and filling a cache

    @property
    def total(self) -> float:
        return self.steps + self.between_steps + self.setup


def gain_over(reference: RunCost, step_gain: float, between_steps: float, setup: float) -> float:
    """How many times shorter the run becomes with faster steps, and with these other costs."""
    if reference.between_steps / SURVEY_NOISE < between_steps < reference.between_steps * SURVEY_NOISE:
        between_steps = reference.between_steps
    return reference.total / (reference.steps / step_gain + between_steps + setup)


def add_contribution(
    steps: list[Contribution], before: Changes, after: Changes, gain: float | None, memory: float
) -> list[Contribution]:
    """Add the change from `before` to `after`. A setting that changes again inherits its earlier value's gain."""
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
    return [*remaining, Contribution(settings=settings, gain=gain, memory=memory or None)]


def split_gain(steps: list[Contribution], singles: list[Contribution], kept: Changes) -> list[Contribution]:
    """Split the gain of settings that were adopted together, by what removing each one cost. Lists only `kept`."""
    keys = {key for single in singles for key in single.settings}
    untouched = [step for step in steps if not keys & step.settings.keys()]
    measured = sorted((s for s in singles if s.settings.items() <= kept.items()), key=lambda s: -(s.gain or 0))
    credited = {key for step in (*measured, *untouched) for key in step.settings}
    rest = {key: value for key, value in kept.items() if key not in credited}
    return [*measured, *untouched, *([Contribution(settings=rest)] if rest else [])]
