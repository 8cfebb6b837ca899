"""Attribute each moment of a run to an owner, such as a hook, without making a GPU wait."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from trainperf.measure import clock

# The owner of the time that nobody has claimed.
LOOP = ""
# The start, the end and the owner of each.
Laps = list[tuple[clock.Mark, clock.Mark, str]]


class Stopwatch:
    """On CUDA the marks are on the device's timeline, so the host's work counts only where the device waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._owners = device, [LOOP]
        self._laps: Laps = []
        self._last = clock.mark(device)

    def enter(self, owner: str) -> None:
        self._lap()
        self._owners.append(owner)

    def leave(self) -> None:
        self._lap()
        self._owners.pop()

    def take(self) -> Laps:
        """All that has happened since the last call."""
        self._lap()
        laps, self._laps = self._laps, []
        return laps

    def _lap(self) -> None:
        now = clock.mark(self._device)
        self._laps.append((self._last, now, self._owners[-1]))
        self._last = now


def seconds_by_owner(lap_lists: Iterable[Laps]) -> dict[str, float]:
    """An absent owner gives 0. The device must have passed every mark."""
    totals: dict[str, float] = defaultdict(float)
    for laps in lap_lists:
        for start, end, owner in laps:
            totals[owner] += clock.between(start, end)
    return totals
