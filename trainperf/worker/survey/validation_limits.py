"""How many batches of each validation loader a survey takes."""

import math
from typing import TYPE_CHECKING

from trainperf.worker.survey.bursts import whole_bursts, workers_set_the_pace
from trainperf.worker.survey.prediction import COLD_BATCHES

if TYPE_CHECKING:
    from trainperf.worker.context import Worker

_MOST_BURST, _LEAST_STEADY_BATCHES = 4, 2


class ValidationLimits:
    """The first validation takes the least. What it shows sets the limits of the next."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.real_batches: dict[int, float] = {}  # in each loader; infinite for a stream that was cut
        self._limits: dict[int, float] = {}
        self._next_limits: dict[int, float] = {}

    def batches_to_take(self, loader: int, real: float, least: int, is_only_one: bool) -> float:
        """The only validation of a survey must go beyond the workers' first burst."""
        if math.isfinite(real) or loader not in self.real_batches:
            self.real_batches[loader] = real
        if is_only_one:
            burst = min(_MOST_BURST, self._worker.validation_workers(loader))
            least = COLD_BATCHES + whole_bursts(_LEAST_STEADY_BATCHES, burst)
        limit = self._limits.setdefault(loader, least)
        return real if real <= 1.5 * limit else limit

    def plan_next(self, loader: int, taken: int, first_wait: float, first_batch: float, wanted: float) -> int:
        """For about `wanted` batches beyond the cold ones. Returns how many the workers may still be loading."""
        real = self.real_batches.setdefault(loader, taken)
        if taken < self._limits.get(loader, 0) and math.isinf(real):
            self.real_batches[loader] = real = taken  # the stream has ended
        workers = self._worker.validation_workers(loader)
        burst = workers if workers_set_the_pace(workers, first_wait, first_batch) else 1
        self._next_limits[loader] = COLD_BATCHES + whole_bursts(wanted, burst)
        return 2 * workers * (taken < real)

    def agree(self) -> None:
        """One rank may validate alone, so the ranks agree on the next limits only after the epoch."""
        for limits in self._worker.gather(self._next_limits):
            self._limits |= limits
