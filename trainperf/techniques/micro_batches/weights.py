"""The weight of each term of each micro-batch, such that the gradients add up to those of the whole batch."""

from contextlib import ExitStack

import torch
import torch.distributed as dist

from trainperf._utils.world import World
from trainperf.data.batching import Share
from trainperf.techniques.micro_batches.rules import LossRules
from trainperf.techniques.micro_batches.terms import Number, Reduction, Term, weighted


class LossWeights:
    """For one batch. Ranks that the project chose each keep a batch of their own, as they do in Lightning."""

    def __init__(self, world: World, device: torch.device, rules: LossRules, share: Share) -> None:
        self.world, self.rules, self.keys = world, rules, rules.counted
        # Gradients are averaged over the ranks afterwards, so weights are larger by their number.
        self.ranks = world.ranks if world.overrides_ranks else 1
        self.samples = share.total if world.overrides_ranks else share.samples
        self.hooks = ExitStack()
        self.totals: torch.Tensor | None = None  # of each counted term, over the whole batch
        self._seen = torch.zeros(len(self.keys), device=device)
        self._guess: torch.Tensor | None = None
        self._parts: list[tuple[torch.Tensor, Reduction, int | None, Number]] = []

    def counts(self, terms: list[Term], samples: int) -> torch.Tensor:
        counts = torch.zeros_like(self._seen)
        for term in terms if samples else ():
            if self.rules.reduction_of(term) is Reduction.COUNTED and (count := term.count()) is not None:
                counts[self.keys.index(term.key)] = count
        return counts

    def set_totals(self, counts: torch.Tensor) -> None:
        """`counts` are those of all this rank's micro-batches."""
        self.totals = self._over_ranks(counts)

    def add(self, terms: list[Term], loss: torch.Tensor | None, samples: int, left: int, late: bool) -> Number | None:
        """Weight a micro-batch for its backward pass. `left` more follow it.

        Where totals were not set ahead, a guess is used. The last micro-batch then returns the factor
        that corrects the gradients: those so far, or with `late`, those after its own backward pass too.
        """
        counts, factor, divisors = self.counts(terms, samples), None, self.totals
        if self.keys and self.totals is None:
            self._seen += counts
            if left and self._guess is None:
                # Any positive number would do. One near the total keeps fp16 gradients in range.
                self._guess = self._over_ranks(counts * (left + 1)).clamp(min=self.samples)
            if not left:
                self.set_totals(self._seen)
            divisors = self._guess if left or (late and self._guess is not None) else self.totals
            if self.totals is not None and self._guess is not None:
                factor = torch.where(self.totals != 0, self._guess / self.totals, 1)[0]
        for term in terms:
            reduction = self.rules.reduction_of(term)
            slot = self.keys.index(term.key) if reduction is Reduction.COUNTED else None
            amount = float(samples) if slot is None else counts[slot]
            term.weigh(self._weight(reduction, slot, amount, divisors), self.hooks)
            self._parts.append((term.value, reduction, slot, amount))
        if loss is not None and self.rules.by_term:  # constants, which have no gradient
            rest = loss.detach().reshape(()) - sum(term.value for term in terms)
            self._parts.append((rest.nan_to_num(0.0, 0.0, 0.0), Reduction.SAMPLES, None, float(samples)))
        return factor

    def loss_value(self) -> torch.Tensor | None:
        """This rank's loss. Its mean over the ranks is the loss of the whole batch."""
        values = [weighted(value, self._weight(*rest, self.totals)) for value, *rest in self._parts]  # type: ignore[arg-type,call-arg]
        return torch.stack(values).sum() if values else None

    def _weight(self, reduction: Reduction, slot: int | None, amount: Number, totals: torch.Tensor | None) -> Number:
        if reduction is Reduction.COUNTED:
            assert totals is not None and slot is not None
            return torch.where(totals[slot] != 0, self.ranks * amount / totals[slot], 0)
        if not amount:  # a dummy micro-batch
            return 0.0
        if reduction is Reduction.SUM:  # the project's own ranks would have averaged their sums
            return self.ranks / self.world.script_ranks if self.world.overrides_ranks else 1.0
        return self.ranks * amount / self.samples

    def _over_ranks(self, counts: torch.Tensor) -> torch.Tensor:
        if self.ranks == 1:
            return counts
        total = counts.clone()
        dist.all_reduce(total)
        return total / self.world.tensor_parallel
