"""Check trainperf's measurements against trials whose amounts of work and memory are known."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainperf._utils import pauses
from trainperf.analysis.comparison import Comparison
from trainperf.commands.bench import bench_candidates
from trainperf.commands.selftest.checks import (
    FAILED,
    PASSED,
    SKIPPED,
    CheckTrialError,
    Devices,
    project_trial,
    run_or_raise,
    seen_in,
)
from trainperf.records import metrics
from trainperf.records.trial import Trial
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.session import Session

_MATMULS, _MORE_MATMULS = 10, 15
_BENCH_SECONDS = {"cpu": 25, "cuda": 45}
# Wide, since the machine may be busy. These checks catch gross errors, and the benchmarks measure the accuracy.
_SPEED_TOLERANCE, _MEMORY_TOLERANCE = 0.15, 0.05
_TRIES = 3
_PLANTED_MB = {"cpu": 64, "cuda": 256}


@dataclass
class MeasurementChecks:
    """Each check returns a status and a detail. The two checks of `bench` share one benchmark."""

    session: Session
    devices: Devices

    def bench_finds_a_slowdown(self) -> tuple[str, str]:
        row, expected = self._bench.rows[1], _MATMULS / _MORE_MATMULS
        assert row.speedup
        is_right = row.verdict == "slower" and abs(row.speedup / expected - 1) <= _SPEED_TOLERANCE
        detail = f"Steps with 50% more work ran at {row.speedup:.2f}x ({row.verdict}). Expected: {expected:.2f}x."
        return PASSED if is_right else FAILED, detail

    def bench_agrees_with_a_stopwatch(self) -> tuple[str, str]:
        return self._against_stopwatch(lambda: self._bench.rows[0].samples_per_s or 0)

    def run_agrees_with_a_stopwatch(self) -> tuple[str, str]:
        trial = self._matmul_trial("train", _MATMULS).with_options(max_steps=80)
        return self._against_stopwatch(lambda: run_or_raise(self.session, trial, "run").metrics[metrics.SAMPLES_PER_S])

    def memory_matches_the_allocator(self) -> tuple[str, str]:
        result = run_or_raise(self.session, self._memory_trial(), "memory")
        held, figures = seen_in(result).allocator_mb, result.metrics
        activations, peak = figures[metrics.ACTIVATIONS_MB], figures[metrics.PEAK_MB]
        is_right = all(abs(a / b - 1) <= _MEMORY_TOLERANCE for a, b in ((activations, self._planted_mb), (peak, held)))
        detail = (
            f"A tensor of {self._planted_mb} MB shows as {activations:.0f} MB of activations. "
            f"The peak is {peak:.0f} MB, and the allocator held {held:.0f} MB."
        )
        return PASSED if is_right else FAILED, detail

    def memory_counts_cuda_graphs(self) -> tuple[str, str]:
        if self.devices.accelerator != "cuda":
            return SKIPPED, "It needs an NVIDIA GPU."
        trial = self._memory_trial().with_settings(compile="reduce-overhead")
        peak = run_or_raise(self.session, trial, "memory under graphs").metrics[metrics.PEAK_MB]
        detail = f"With a tensor of {self._planted_mb} MB, the peak is {peak:.0f} MB."
        return PASSED if peak >= self._planted_mb else FAILED, detail

    @property
    def _planted_mb(self) -> int:
        return _PLANTED_MB[self.devices.accelerator]

    def _memory_trial(self) -> Trial:
        side = math.isqrt(self._planted_mb * 2**20 // 4)
        return project_trial("ballast", {"accelerator": self.devices.accelerator}, "prove", {"side": side})

    def _matmul_trial(self, task: str, products: int) -> Trial:
        return project_trial(
            "busy", {"accelerator": self.devices.accelerator, "threads": 1}, task, {"products": products}
        )

    @functools.cached_property
    def _bench(self) -> Comparison:
        budget = _BENCH_SECONDS[self.devices.accelerator]
        candidates = [
            Candidate(self._matmul_trial("train", count).with_options(budget=budget), f"bench {count}")
            for count in (_MATMULS, _MORE_MATMULS)
        ]
        comparison = bench_candidates(self.session, candidates, pauses.clock() - self.session.waited)
        if self.session.stopped:
            raise KeyboardInterrupt
        for candidate in candidates:
            if not candidate.ok:
                raise CheckTrialError(candidate.result)
        return comparison

    def _stopwatch(self) -> float:
        return run_or_raise(self.session, self._matmul_trial("stopwatch", _MATMULS), "stopwatch").metrics[
            metrics.SAMPLES_PER_S
        ]

    def _against_stopwatch(self, measure: Callable[[], float]) -> tuple[str, str]:
        """A shared machine's speed drifts, so the stopwatch runs before and after, and a mismatch is tried again.

        A real fault shows on every try.
        """
        after = self._stopwatch()
        for _ in range(_TRIES):
            before, rate, after = after, measure(), self._stopwatch()
            low, high = sorted((before, after))
            detail = f"It gave {rate:,.0f} samples/s. A synchronised stopwatch gave {low:,.0f} and {high:,.0f}."
            if (1 - _SPEED_TOLERANCE) * low <= rate <= (1 + _SPEED_TOLERANCE) * high:
                return PASSED, detail
        return FAILED, detail
