"""Give each moment of a run to whoever owns it, without making a GPU wait."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from trainperf.measure import clock

# The owner of the time that nobody has claimed.
LOOP = ""
# Laps, each with its start, its end and its owner.
Stretch = list[tuple[clock.Mark, clock.Mark, str]]


class Stopwatch:
    """On CUDA the marks are on the device's timeline, so the host's work counts only where the device waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._owners = device, [LOOP]
        self._laps: Stretch = []
        self._last = clock.mark(device)

    def enter(self, owner: str) -> None:
        self._lap()
        self._owners.append(owner)

    def leave(self) -> None:
        self._lap()
        self._owners.pop()

    def take(self) -> Stretch:
        """All that has happened since the last call."""
        self._lap()
        stretch, self._laps = self._laps, []
        return stretch

    def _lap(self) -> None:
        now = clock.mark(self._device)
        self._laps.append((self._last, now, self._owners[-1]))
        self._last = now


def seconds_by_owner(stretches: Iterable[Stretch]) -> dict[str, float]:
    """It is 0 for an owner who had no time. The device must have passed every mark."""
    totals: dict[str, float] = defaultdict(float)
    for stretch in stretches:
        for start, end, owner in stretch:
            totals[owner] += clock.between(start, end)
    return totals
