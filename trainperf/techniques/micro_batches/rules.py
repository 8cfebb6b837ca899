"""How to combine the micro-batches of a step, as inferred from a few samples and their two halves."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf._utils.snapshot_entries import same
from trainperf.techniques.micro_batches.terms import WHOLE_LOSS, Reduction, Term


@dataclass
class LossRules:
    reductions: dict[str, Reduction] = field(default_factory=dict)  # by the key of each term
    # The name of the node behind a loss of one term. Another name means that the loss has changed.
    node: str | None = None
    only_term: str | None = None  # the key that a loss of one term has when it is read term by term
    proven: set[str] = field(default_factory=set)  # the terms that were not near zero, which fits any reduction
    # The model's state that each call changes alike, whatever its samples, such as a counter or an averaged teacher.
    per_call: set[str] = field(default_factory=set)
    # The state that a call changes according to its samples, such as a tally.
    accumulated: set[str] = field(default_factory=set)
    # The logged or returned numbers that add up over the samples, and those that equal the loss.
    summed: set[str] = field(default_factory=set)
    losses: set[str] = field(default_factory=set)
    largest_loss: float = 0.0
    problem: str | None = None  # why no weighting gives the gradients of the whole batch

    @property
    def by_term(self) -> bool:
        return bool(self.reductions) and WHOLE_LOSS not in self.reductions

    @property
    def counted(self) -> list[str]:
        """The terms whose counts the ranks exchange. Before any experiment, the loss may be one of them."""
        counted = [key for key, reduction in self.reductions.items() if reduction is Reduction.COUNTED]
        return counted if self.reductions else [WHOLE_LOSS]

    def knows(self, term: Term) -> bool:
        return term.key in self.reductions and (self.by_term or term.node.name() == self.node)

    def reduction_of(self, term: Term) -> Reduction:
        if self.knows(term):
            return self.reductions[term.key]
        are_all_sums = set(self.reductions.values()) == {Reduction.SUM}
        likely = term.likely_reduction or (Reduction.SUM if are_all_sums else Reduction.SAMPLES)
        return Reduction.SAMPLES if likely is Reduction.COUNTED and term.key not in self.counted else likely


@dataclass
class TermValue:
    """What is kept of a Term once its graph is gone."""

    value: float
    count: float | None
    likely: Reduction | None
    node: str
    addends: int = 0

    @classmethod
    def of(cls, term: Term) -> "TermValue":
        count = None if (counted := term.count()) is None else float(counted)
        return cls(float(term.value), count, term.likely_reduction, term.node.name(), term.addends)


@dataclass
class Observation:
    """One forward pass."""

    samples: int
    loss: TermValue
    terms: dict[str, TermValue]
    counts_vary: bool
    written: set[str]  # the frozen weights and buffers that it wrote to, whether or not their values changed
    ranked: list[int]  # how many values each of its rankings chose from
    numbers: dict[str, float] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)


def infer_rules(
    whole: Observation, halves: list[Observation], tolerance: float, shapes_vary: bool, noise: float
) -> LossRules:
    """`tolerance` is relative to each term. A difference below `noise` is no problem, however small its term."""
    counts_vary = shapes_vary or any(each.counts_vary for each in (whole, *halves))
    sizes = [half.samples for half in halves]
    absent = TermValue(0.0, 0.0, None, "")  # a half lacks a term that needs certain samples
    terms = {key: (value, [half.terms.get(key, absent) for half in halves]) for key, value in whole.terms.items()}
    rules = _fit(terms, sizes, tolerance, counts_vary, noise)
    as_one = _fit({WHOLE_LOSS: (whole.loss, [half.loss for half in halves])}, sizes, tolerance, counts_vary, noise)
    # A loop over the samples makes a term of each, and those cannot be matched.
    is_loop = any(half.terms.keys() != whole.terms.keys() for half in halves) and not as_one.problem
    if len(terms) == 1 or (rules.problem and is_loop):
        rules, as_one.node = as_one, whole.loss.node
        rules.only_term = next(iter(terms)) if len(terms) == 1 else None
    rules.largest_loss = abs(whole.loss.value)
    # A teacher starts as a copy of its student, so its first update leaves its values as they were.
    rules.per_call = whole.written - whole.changes.keys()
    for name, change in whole.changes.items():
        is_alike = all(name in half.changes and same(half.changes[name], change) for half in halves)
        (rules.per_call if is_alike else rules.accumulated).add(name)
    for name, number in whole.numbers.items():
        numbers = [half.numbers.get(name, math.nan) for half in halves]
        if all(same(each.numbers.get(name), each.loss.value) for each in (whole, *halves)):
            rules.losses.add(name)
        elif number and math.isclose(sum(numbers), number, rel_tol=tolerance):
            rules.summed.add(name)
    return rules


def merge_rules(found: list[LossRules]) -> LossRules:
    """The first that tells terms apart, with what the others saw and it did not: terms, and counts that vary."""
    if len({each.node for each in found}) > 1:  # as when two losses take turns
        found = list(map(_by_term, found))
    rules = next((each for each in found if each.by_term), found[0])
    for other in found:
        if other.by_term == rules.by_term and other.node == rules.node:
            varying = [key for key in other.counted if rules.reductions.get(key) is Reduction.SAMPLES]
            if any(_is_sum(rules, key) != _is_sum(other, key) for key in rules.proven & other.proven):
                rules.problem = rules.problem or "a term of the loss is a sum in some steps and a mean in others"
            proven = {key: other.reductions[key] for key in other.proven - rules.proven}
            rules.proven |= other.proven
            rules.reductions = other.reductions | rules.reductions | proven | dict.fromkeys(varying, Reduction.COUNTED)
        rules.largest_loss = max(rules.largest_loss, other.largest_loss)
        rules.summed |= other.summed
        rules.accumulated |= other.accumulated
        rules.problem = rules.problem or other.problem
    return rules


def _by_term(rules: LossRules) -> LossRules:
    if (key := rules.only_term) is None:
        return rules
    reductions, proven = {key: rules.reductions[WHOLE_LOSS]}, {key} if rules.proven else set()
    return replace(rules, reductions=reductions, proven=proven, node=None, only_term=None)


def _is_sum(rules: LossRules, key: str) -> bool:
    return rules.reductions[key] is Reduction.SUM


def _fit(
    terms: dict[str, tuple[TermValue, list[TermValue]]],
    sizes: list[int],
    tolerance: float,
    counts_vary: bool,
    noise: float,
) -> LossRules:
    """`terms` holds each term's value on the whole, and on the halves."""
    rules = LossRules()
    for key, (whole, parts) in terms.items():
        reduction, error = _best_reduction(whole, parts, sizes, tolerance)
        per_sample = [(part.count or 0) / size for part, size in zip(parts, sizes, strict=True)]
        is_fixed = not counts_vary and math.isclose(min(per_sample), max(per_sample), rel_tol=1e-4)
        rules.reductions[key] = Reduction.SAMPLES if reduction is Reduction.COUNTED and is_fixed else reduction
        if abs(whole.value) * tolerance > noise:
            rules.proven.add(key)
        if error > tolerance and (
            math.isinf(error) or error * max(abs(each.value) for each in (whole, *parts)) > noise
        ):
            rules.problem = (
                "the loss of a batch does not follow from the losses of its halves, "
                "as when it pairs samples or uses statistics of the batch"
            )
    return rules


def _best_reduction(
    whole: TermValue, parts: list[TermValue], sizes: list[int], tolerance: float
) -> tuple[Reduction, float]:
    """The one under which the parts come nearest to the whole, and the relative error that is left."""
    weights = {Reduction.SAMPLES: [size / sum(sizes) for size in sizes], Reduction.SUM: [1.0] * len(parts)}
    counts = [part.count or 0.0 for part in parts]
    if whole.count and math.isclose(sum(counts), whole.count, rel_tol=max(tolerance, 1e-4)):
        weights = {Reduction.COUNTED: [count / sum(counts) for count in counts]} | weights

    def error(reduction: Reduction) -> float:
        values = [weight * part.value for weight, part in zip(weights[reduction], parts, strict=True) if weight]
        scale = max(abs(whole.value), sum(map(abs, values)))
        if not all(map(math.isfinite, values)):
            return math.inf
        return abs(sum(values) - whole.value) / scale if scale else 0.0

    # A term that happens to be zero fits them all, and keeps what its graph suggests. A sum with as many addends
    # for fewer samples is not over the samples, such as a penalty on weights that start at zero.
    is_over_others = whole.addends and all(part.addends == whole.addends for part in parts)
    likely = Reduction.SAMPLES if is_over_others else whole.likely
    candidates = sorted(weights, key=lambda reduction: reduction is not likely)
    best = next((each for each in candidates if error(each) <= tolerance), None) or min(candidates, key=error)
    return best, error(best)
