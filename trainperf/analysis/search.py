"""How `tune` ranks the candidates in a race, and credits each setting with its gain."""

import math
from dataclasses import dataclass

from trainperf.analysis.space import Changes

# After each round: how far a candidate's score may be behind the leader's. One round alone can stray by 15%.
MARGINS = (0.2, 0.07, 0.05, 0)
# A change must make the run this much faster to be adopted.
LEAST_GAIN = 1.02
# Gains that differ by less than this share are not told apart.
NOISE = 0.04
# The length that is assumed for a run when it is unknown.
LONG_RUN_SECONDS = 3600


@dataclass(kw_only=True)
class Added:
    """What a change did when it was added to those before it. `gain` is a factor, from the search's short rounds."""

    settings: Changes
    gain: float | None = None
    memory: float | None = None  # the peak, as a factor


def score(run_seconds: float, setup_before: float, gain: float, setup_after: float) -> float:
    """The logarithm of how many times shorter a run of `run_seconds` becomes, set-up included."""
    return math.log((run_seconds + setup_before) / (run_seconds / gain + setup_after))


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
