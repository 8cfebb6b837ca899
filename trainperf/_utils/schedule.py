"""When to check a fast path against the original: at the start, and then at growing, irregular intervals."""

import math
import random


class CheckSchedule:
    """About ten checks in the first 1,000 calls, 25 in 10,000 and 220 in a million. Every rank has the same ones.

    The intervals are irregular so that they cannot fall in step with something periodic, such as a loss term
    that applies to every fourth batch.
    """

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._calls = self._next = 0

    def is_due(self) -> bool:
        """Call it once for each batch."""
        call, self._calls = self._calls, self._calls + 1
        if call < self._next:
            return False
        interval = min(3 + 1.5 * call, 9 * math.sqrt(call + 1))
        self._next = call + round(interval * self._random.uniform(0.7, 1.3))
        self._next += (call + 5 - self._next) % 12  # in turn, each remainder of 2, 3 and 4
        return True


def checks_in(calls: int) -> int:
    schedule = CheckSchedule()
    # Beyond this, counting would be slow, and their number grows with the square root.
    counted = min(calls, 10_000)
    return round(sum(schedule.is_due() for _ in range(counted)) * math.sqrt(calls / max(1, counted)))
