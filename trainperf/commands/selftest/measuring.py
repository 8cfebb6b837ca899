"""Checks of the measurements: known amounts of work and memory are planted, and then asked for."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainperf._utils import pauses
from trainperf.analysis.comparison import Comparison
from trainperf.commands.bench import bench_sides
from trainperf.commands.selftest.checks import (
    FAILED,
    PASSED,
    SKIPPED,
    Devices,
    TrialFailed,
    finished,
    project_trial,
    seen_in,
)
from trainperf.records import metrics
from trainperf.records.trial import Trial
from trainperf.supervisor.rounds import Side
from trainperf.supervisor.session import Session

_PRODUCTS, _MORE_PRODUCTS = 10, 15
_BENCH_SECONDS = {"cpu": 25, "cuda": 45}
# These checks look for a figure that is wrong in kind, on a machine that may be busy. The benchmarks give precision.
_SPEED_TOLERANCE, _MEMORY_TOLERANCE = 0.15, 0.05
_TRIES = 3
_BALLAST_MB = {"cpu": 64, "cuda": 256}


@dataclass
class Measuring:
    """Each check gives a status and a detail. Those of speed share their trials."""

    session: Session
    devices: Devices

    def bench_finds_a_slowdown(self) -> tuple[str, str]:
        row, expected = self._bench.rows[1], _PRODUCTS / _MORE_PRODUCTS
        assert row.speedup
        is_right = row.verdict == "slower" and abs(row.speedup / expected - 1) <= _SPEED_TOLERANCE
        detail = (
            f"Steps with half as much work again are {row.speedup:.2f}x, {row.verdict}. The truth is {expected:.2f}x."
        )
        return PASSED if is_right else FAILED, detail

    def bench_agrees_with_a_stopwatch(self) -> tuple[str, str]:
        return self._against_stopwatch(lambda: self._bench.rows[0].samples_per_s or 0)

    def run_agrees_with_a_stopwatch(self) -> tuple[str, str]:
        trial = self._busy("train", _PRODUCTS).with_options(max_steps=80)
        return self._against_stopwatch(lambda: finished(self.session, trial, "run").metrics[metrics.SAMPLES_PER_S])

    def memory_matches_the_allocator(self) -> tuple[str, str]:
        result = finished(self.session, self._ballast(), "memory")
        held, figures = seen_in(result).allocator_mb, result.metrics
        activations, peak = figures[metrics.ACTIVATIONS_MB], figures[metrics.PEAK_MB]
        is_right = all(abs(a / b - 1) <= _MEMORY_TOLERANCE for a, b in ((activations, self._planted_mb), (peak, held)))
        detail = (
            f"A planted {self._planted_mb} MB shows as {activations:.0f} MB of activations. "
            f"The peak is {peak:.0f} MB, and the allocator held {held:.0f} MB."
        )
        return PASSED if is_right else FAILED, detail

    def memory_counts_cuda_graphs(self) -> tuple[str, str]:
        if self.devices.accelerator != "cuda":
            return SKIPPED, "It needs an NVIDIA GPU."
        trial = self._ballast().with_settings(compile="reduce-overhead")
        peak = finished(self.session, trial, "memory under graphs").metrics[metrics.PEAK_MB]
        return (
            PASSED if peak >= self._planted_mb else FAILED,
            f"With a planted {self._planted_mb} MB, the peak is {peak:.0f} MB.",
        )

    @property
    def _planted_mb(self) -> int:
        return _BALLAST_MB[self.devices.accelerator]

    def _ballast(self) -> Trial:
        side = math.isqrt(self._planted_mb * 2**20 // 4)
        return project_trial("ballast", {"accelerator": self.devices.accelerator}, "prove", {"side": side})

    def _busy(self, task: str, products: int) -> Trial:
        return project_trial(
            "busy", {"accelerator": self.devices.accelerator, "threads": 1}, task, {"products": products}
        )

    @functools.cached_property
    def _bench(self) -> Comparison:
        budget = _BENCH_SECONDS[self.devices.accelerator]
        sides = [
            Side(self._busy("train", n).with_options(budget=budget), f"bench {n}") for n in (_PRODUCTS, _MORE_PRODUCTS)
        ]
        comparison = bench_sides(self.session, sides, pauses.clock() - self.session.waited)
        if self.session.stopped:
            raise KeyboardInterrupt
        for side in (side for side in sides if not side.ok):
            raise TrialFailed(side.result)
        return comparison

    def _stopwatch(self) -> float:
        return finished(self.session, self._busy("stopwatch", _PRODUCTS), "stopwatch").metrics[metrics.SAMPLES_PER_S]

    def _against_stopwatch(self, measure: Callable[[], float]) -> tuple[str, str]:
        """The machine may change its pace in between, so the stopwatch is read before and after.

        A shared machine does so from second to second, and a figure that is wrong in kind is wrong on every try.
        """
        after = self._stopwatch()
        for _ in range(_TRIES):
            before, rate, after = after, measure(), self._stopwatch()
            low, high = sorted((before, after))
            detail = f"It gave {rate:,.0f} samples/s. A synchronised stopwatch gave {low:,.0f} and {high:,.0f}."
            if (1 - _SPEED_TOLERANCE) * low <= rate <= (1 + _SPEED_TOLERANCE) * high:
                return PASSED, detail
        return FAILED, detail
