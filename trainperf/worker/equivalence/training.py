"""Does the training under some of the settings follow that of plain Lightning?"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from trainperf.worker.equivalence.differences import Difference, What, error, first_difference, gradient_error, size
from trainperf.worker.equivalence.peers import SideFailed
from trainperf.worker.equivalence.scope import KEEP_RANDOMNESS
from trainperf.worker.equivalence.sides import Sides
from trainperf.worker.equivalence.tape import Tape
from trainperf.worker.equivalence.tracer import Manner, Tracer
from trainperf.worker.equivalence.trajectory import Trajectory

# Rounding-sized noise for the weights. In fp32 a second, larger dose tips more ReLUs and maxima, as rounding may.
_JITTERS = {"fp32": (2**-21, 2**-17), "tf32": (2**-11,), "fp16": (2**-11,), "bf16": (2**-8,)}
_LOSS_SCALES = (2.0**10, 2.0**4, 2.0**-2)


@dataclass
class Finding:
    """With neither a difference nor a doubt, the sides are the same."""

    difference: Difference | None = None
    doubt: str | None = None
    gradient_error: float | None = None
    weight_error: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    tried: Trajectory | None = None


@dataclass
class TrainingCheck:
    sides: Sides
    _tape: Tape = field(default_factory=Tape)
    _tape_was_sent: bool = False
    _first_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    _followed: dict[tuple[frozenset[str], Manner], Trajectory] = field(default_factory=dict)

    def flops_per_sample(self) -> float:
        """Counted in the plain run, where checkpointing cannot add to them and compiled code cannot hide them."""
        return self._plain(Manner()).flops_per_sample

    def compare(self, keys: Collection[str]) -> Finding:
        plain = self._plain(Manner())
        if not plain.gradients or not math.isfinite(size(plain.weights)):
            return Finding(doubt="plain Lightning took no finite step in a few short epochs")
        exact = [key for key in keys if key in KEEP_RANDOMNESS]
        if len(exact) == len(keys) or not (plain.drew_random or plain.has_generator):
            return self._judge(keys, Manner())
        # Another layout or split draws other masks, which is no error. A recomputation that does so is one.
        finding = self._judge(keys, Manner(steady=True))
        if "compile" in keys:
            finding.left_out["compile"] = "the step draws random numbers, which compiled code draws differently"
        if not finding.difference and "checkpointing" in exact:
            with_randomness = self._judge(exact, Manner())
            return with_randomness if with_randomness.difference else finding
        return finding

    def _judge(self, keys: Collection[str], manner: Manner) -> Finding:
        precision = self.sides.scope.precision
        plain = self._plain(manner)
        try:
            tried = self._follow(keys, manner)
        except SideFailed as failure:
            # After a whole real run, or without random numbers, a failure is more likely to be the check's own.
            if failure.out_of_memory or manner.steady or self.sides.worker.trial.task == "train":
                raise
            return Finding(Difference(What.FAILURE, f"Training fails where plain Lightning's does not ({failure})"))
        finding = Finding(None, None, gradient_error(tried, plain), error(tried.weights, plain.weights), tried=tried)
        if not first_difference(plain, tried, precision):
            return finding
        # Deep networks magnify rounding, and a project may not repeat itself. Both are measured.
        again, noisy = replace(manner, other_draws=manner.steady), []
        for jitter in _JITTERS[precision]:
            noisy.append(self._follow((), replace(again, jitter=jitter)))
            finding.difference = first_difference(plain, tried, precision, noisy)
            if not finding.difference:
                break
        if finding.difference or not first_difference(plain, noisy[-1], precision):
            return finding
        if first_difference(plain, self._follow((), again), precision):
            finding.doubt = "plain Lightning does not repeat itself, as when the step has a generator of its own"
        elif gradient_error(tried, plain) > 1:
            finding.doubt = f"{precision} rounding alone changes this model's gradients beyond recognition"
        return finding

    def _plain(self, manner: Manner) -> Trajectory:
        if manner.steady:
            return self._follow((), manner)
        return self._follow((), Manner(counts_flops=True, one_batch=not self.sides.scope.training_suspects))

    def _follow(self, keys: Collection[str], manner: Manner) -> Trajectory:
        """A step that fp16 skips would put a side behind, so a loss scale is found with which none is."""
        name = frozenset(keys), manner
        for scale in _LOSS_SCALES:
            if name not in self._followed or self._followed[name].overflowed:
                self._followed[name] = self._run(keys, replace(manner, loss_scale=scale))
        if self._followed[name].overflowed and not keys:
            raise SideFailed("plain Lightning overflows in fp16")
        return self._followed[name]

    def _run(self, keys: Collection[str], manner: Manner) -> Trajectory:
        sides, peers = self.sides, self.sides.peers
        together = sides.is_together(keys)
        if together and not sides.is_together(()) and not self._tape_was_sent:  # the first rank has recorded alone
            self._tape, self._tape_was_sent = peers.from_first(self._tape), True
        tracer = Tracer(sides.scope, self._tape, manner, self._first_weights)
        sides.run(keys, tracer)
        trajectory = tracer.trajectory
        if together:
            trajectory.other_ranks = peers.gather((trajectory.weights, trajectory.rates))[1:]
        return peers.from_first(trajectory)
