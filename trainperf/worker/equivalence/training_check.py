"""Does the training under some of the settings follow that of plain Lightning?"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from trainperf.measure.sketch import relative_error, total_norm
from trainperf.worker.equivalence.differences import (
    Aspect,
    Difference,
    first_difference,
    gradient_error,
)
from trainperf.worker.equivalence.plan import KEEP_RANDOMNESS
from trainperf.worker.equivalence.rank_group import FitFailed
from trainperf.worker.equivalence.recorded_data import RecordedData
from trainperf.worker.equivalence.short_fits import ShortFits
from trainperf.worker.equivalence.trajectory import Trajectory
from trainperf.worker.equivalence.trajectory_recorder import FitOptions, TrajectoryRecorder

# Rounding-sized noise for the weights. In fp32 a second, larger dose tips more ReLUs and maxima, as rounding may.
_JITTERS = {"fp32": (2**-21, 2**-17), "tf32": (2**-11,), "fp16": (2**-11,), "bf16": (2**-8,)}
# A discrete choice in the step, as in hard-pair mining, does not move until the noise is large enough to flip it.
# So fp32 also gets ten times the noise, with either sign, and then a smaller multiple of its effect is allowed.
_TIPPING_JITTERS, _TIPPING_MARGIN = (10 * 2**-17, -10 * 2**-17), 3
_LOSS_SCALES = (2.0**10, 2.0**4, 2.0**-2)


@dataclass
class CheckOutcome:
    """With neither a difference nor a doubt, the fits are the same."""

    difference: Difference | None = None
    doubt: str | None = None
    gradient_error: float | None = None
    weight_error: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    tried: Trajectory | None = None


@dataclass
class TrainingCheck:
    fits: ShortFits
    _data: RecordedData = field(default_factory=RecordedData)
    _data_was_sent: bool = False
    _first_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    _trajectories: dict[tuple[frozenset[str], FitOptions], Trajectory] = field(default_factory=dict)

    def flops_per_sample(self) -> float:
        """Counted in the plain run, where checkpointing cannot add to them and compiled code cannot hide them."""
        return self._plain(FitOptions()).flops_per_sample

    def compare(self, keys: Collection[str]) -> CheckOutcome:
        plain = self._plain(FitOptions())
        if not plain.gradients or not math.isfinite(total_norm(plain.weights)):
            return CheckOutcome(doubt="plain Lightning took no finite step in a few short epochs")
        exact = [key for key in keys if key in KEEP_RANDOMNESS]
        if len(exact) == len(keys) or not (plain.drew_random or plain.has_generator):
            return self._judge(keys, FitOptions())
        if self.fits.worker.trial.task == "check_compile" and not (same := self._judge(keys, FitOptions())).difference:
            return same
        # Another layout or split draws other masks, which is no error. A recomputation that does so is one.
        outcome = self._judge(keys, FitOptions(no_randomness=True))
        if "compile" in keys:
            outcome.left_out["compile"] = "the step draws random numbers, which compiled code draws differently"
        if not outcome.difference and "checkpointing" in exact:
            with_randomness = self._judge(exact, FitOptions())
            return with_randomness if with_randomness.difference else outcome
        return outcome

    def _judge(self, keys: Collection[str], options: FitOptions) -> CheckOutcome:
        precision = self.fits.plan.precision
        plain = self._plain(options)
        try:
            tried = self._trajectory(keys, options)
        except FitFailed as failure:
            # After a whole real run, or without random numbers, a failure is more likely to be the check's own.
            if failure.out_of_memory or options.no_randomness or self.fits.worker.trial.task == "train":
                raise
            return CheckOutcome(
                Difference(Aspect.FAILURE, f"Training fails where plain Lightning's does not ({failure})")
            )
        outcome = CheckOutcome(
            None, None, gradient_error(tried, plain), relative_error(tried.weights, plain.weights), tried=tried
        )
        if not first_difference(plain, tried, precision):
            return outcome
        # Deep networks magnify rounding, and a project may not repeat itself. Both are measured.
        again, noisy = replace(options, other_draws=options.no_randomness), []
        for jitter in _JITTERS[precision]:
            noisy.append(self._trajectory((), replace(again, jitter=jitter)))
            outcome.difference = first_difference(plain, tried, precision, noisy)
            if not outcome.difference:
                break
        if outcome.difference and outcome.difference.aspect is Aspect.GRADIENTS and precision == "fp32":
            tipped = (self._trajectory((), replace(again, jitter=jitter)) for jitter in _TIPPING_JITTERS)
            if any(not first_difference(plain, tried, precision, [run], _TIPPING_MARGIN) for run in tipped):
                outcome.difference = None
        if outcome.difference or not first_difference(plain, noisy[-1], precision):
            return outcome
        if first_difference(plain, self._trajectory((), again), precision):
            outcome.doubt = "plain Lightning does not repeat itself, as when the step has a generator of its own"
        elif gradient_error(tried, plain) > 1:
            outcome.doubt = f"{precision} rounding alone changes this model's gradients beyond recognition"
        return outcome

    def _plain(self, options: FitOptions) -> Trajectory:
        if options.no_randomness:
            return self._trajectory((), options)
        return self._trajectory((), FitOptions(counts_flops=True, one_batch=not self.fits.plan.training_suspects))

    def _trajectory(self, keys: Collection[str], options: FitOptions) -> Trajectory:
        """A step that fp16 skips would put a fit behind, so a loss scale is found with which none is."""
        name = frozenset(keys), options
        for scale in _LOSS_SCALES:
            if name not in self._trajectories or self._trajectories[name].overflowed:
                self._trajectories[name] = self._run(keys, replace(options, loss_scale=scale))
        if self._trajectories[name].overflowed and not keys:
            raise FitFailed("plain Lightning overflows in fp16")
        return self._trajectories[name]

    def _run(self, keys: Collection[str], options: FitOptions) -> Trajectory:
        fits, group = self.fits, self.fits.group
        on_all_ranks = fits.uses_all_ranks(keys)
        if (
            on_all_ranks and not fits.uses_all_ranks(()) and not self._data_was_sent
        ):  # the first rank has recorded alone
            self._data, self._data_was_sent = group.broadcast(self._data), True
        recorder = TrajectoryRecorder(fits.plan, self._data, options, self._first_weights)
        fits.run(keys, recorder)
        trajectory = recorder.trajectory
        if on_all_ranks:
            trajectory.other_ranks = group.gather((trajectory.weights, trajectory.rates))[1:]
        return group.broadcast(trajectory)
