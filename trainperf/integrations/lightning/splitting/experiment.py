"""Find out how a loss adds up, by computing it on a few samples and on their two halves.

These passes leave no trace: they have no backward pass, log nothing, and the module's state is put back after each.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness, is_plain
from trainperf._utils.patch import override
from trainperf._utils.rng import global_random_state
from trainperf._utils.snapshot import Snapshot
from trainperf._utils.snapshot_entries import same
from trainperf.integrations.lightning.splitting.reports import Report
from trainperf.integrations.lightning.splitting.terms import WHOLE_LOSS, Kind, ScalarValues, Term, read_terms

# An averaged copy of a model is no larger than the model. What is far larger is a frozen backbone, too costly to copy.
_MAX_FROZEN_SHARE = 2


@dataclass
class Rules:
    """How to join the pieces of a batch."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    # The name of the node behind a loss of one term. Another name means that the loss has changed.
    node: str | None = None
    # Attributes that each call changes alike, whatever its samples, such as a counter or an averaged teacher.
    per_call: set[str] = field(default_factory=set)
    # Attributes that a call changes by its samples, such as a tally.
    carried: set[str] = field(default_factory=set)
    summed: set[str] = field(default_factory=set)
    losses: set[str] = field(default_factory=set)
    problem: str | None = None

    @property
    def by_term(self) -> bool:
        return bool(self.kinds) and WHOLE_LOSS not in self.kinds

    @property
    def counted(self) -> list[str]:
        """The terms whose counts the ranks exchange. Before any experiment, the loss may be one of them."""
        return [key for key, kind in self.kinds.items() if kind is Kind.COUNTED] if self.kinds else [WHOLE_LOSS]

    def knows(self, term: Term) -> bool:
        return term.key in self.kinds and (self.by_term or term.node.name() == self.node)

    def kind_of(self, term: Term) -> Kind:
        if self.knows(term):
            return self.kinds[term.key]
        kind = term.likely_kind or (Kind.SUM if set(self.kinds.values()) == {Kind.SUM} else Kind.SAMPLES)
        return Kind.SAMPLES if kind is Kind.COUNTED and term.key not in self.counted else kind


@dataclass
class _Reading:
    value: float
    count: float | None
    likely: Kind | None
    node: str
    addends: int = 0


@dataclass
class _Pass:
    samples: int
    loss: _Reading
    terms: dict[str, _Reading]
    numbers: dict[str, float]
    changes: dict[str, Any]
    counts_vary: bool
    written: set[str]  # frozen weights and buffers, whether or not their values changed


def learn_rules(
    module: Any, step: Callable[[Any], Any], batches: Sequence[tuple[Callable[[], Any], int]], shapes_vary: bool
) -> Rules | None:
    """`batches` make the whole and then its halves, each with its size. None if the step gave no loss to judge."""
    weights = [param for param in module.parameters() if not torch.nn.parameter.is_lazy(param)]
    trainable = sum(param.numel() for param in weights if param.requires_grad)
    frozen = sum(param.numel() for param in weights) - trainable
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            if isinstance(layer, torch_internals.BatchNorm):  # it has a note of its own
                undo.callback(override(layer, "training", False))
        before = Snapshot(module, frozen_weights=frozen <= _MAX_FROZEN_SHARE * trainable)
        restore_random = global_random_state(module.device)

        def observe(make_batch: Callable[[], Any], samples: int) -> _Pass | None:
            before.restore()
            restore_random()
            return _observe(module, step, make_batch(), samples, before)

        undo.callback(before.restore)
        undo.callback(restore_random)
        passes = [observed for batch in batches if (observed := observe(*batch))]
        if len(passes) < len(batches) or not 0 < abs(passes[0].loss.value) < math.inf:
            return None
        whole, tolerance = passes[0], _tolerance(weights)
        rules = _conclude(whole, passes[1:], tolerance, shapes_vary)
        rules.carried = whole.changes.keys() - rules.per_call
        if rules.carried:
            # As between two pieces: only what every call changes alike is put back.
            before.restore()
            per_call = Snapshot(module, frozen_weights=True, only=rules.per_call)
            observe(*batches[0])
            per_call.restore()
            restore_random()
            again = _observe(module, step, batches[0][0](), whole.samples, before)
            if again and not math.isclose(again.loss.value, whole.loss.value, rel_tol=tolerance):
                rules.problem = (
                    f"training_step changes {min(rules.carried)} from its samples, and reads it back in the next call"
                )
        return rules


def _observe(module: Any, step: Callable[[Any], Any], batch: Any, samples: int, before: Snapshot) -> _Pass | None:
    report, addresses = Report(samples), _addresses(module)
    with contextlib.ExitStack() as undo:
        undo.callback(override(module, "log", report.logger(module.log)))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        if module.device.type == "cuda":  # two samples may be more than a micro-batch
            undo.enter_context(torch.autograd.graph.save_on_cpu())
        steady, scalars = undo.enter_context(DisableRandomness()), undo.enter_context(ScalarValues())
        report.output = step(batch)
    loss = report.output.get("loss") if isinstance(report.output, Mapping) else report.output
    if not torch.is_tensor(loss) or loss.grad_fn is None:
        return None
    (whole,), terms = read_terms(loss, None)[1], read_terms(loss, scalars.values)[1]
    readings = {term.key: _read(term) for term in terms}
    written = {name for name, now in _addresses(module).items() if now in steady.written or now != addresses.get(name)}
    return _Pass(samples, _read(whole), readings, report.numbers(), before.changes(), steady.counted_data, written)


def _addresses(module: torch.nn.Module) -> dict[str, int]:
    if any(map(torch_internals.is_sharded, module.parameters())):  # gathering them moves them
        return {}
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.data_ptr() for name, tensor in tensors if is_plain(tensor) and not tensor.requires_grad}


def _read(term: Term) -> _Reading:
    count = None if (counted := term.count()) is None else float(counted)
    return _Reading(float(term.value), count, term.likely_kind, term.node.name(), term.addends)


def _tolerance(weights: list[torch.Tensor]) -> float:
    """The relative difference that rounding explains. A GPU picks kernels by size, and may run them in TF32."""
    if any(weight.element_size() < 4 for weight in weights):
        return 0.05
    return 2e-5 if all(weight.is_cpu for weight in weights) else 2e-3


def _conclude(whole: _Pass, halves: list[_Pass], tolerance: float, shapes_vary: bool) -> Rules:
    counts_vary = shapes_vary or any(each.counts_vary for each in (whole, *halves))
    sizes = [half.samples for half in halves]
    # A half lacks a term that needs certain samples.
    absent = _Reading(0.0, 0.0, None, "")
    terms = {key: (reading, [half.terms.get(key, absent) for half in halves]) for key, reading in whole.terms.items()}
    rules = _fit(terms, sizes, tolerance, counts_vary)
    as_one = _fit({WHOLE_LOSS: (whole.loss, [half.loss for half in halves])}, sizes, tolerance, counts_vary)
    # A loop over the samples makes a term of each, and those cannot be matched.
    is_loop = any(half.terms.keys() != whole.terms.keys() for half in halves) and not as_one.problem
    if len(terms) == 1 or (rules.problem and is_loop):
        rules, as_one.node = as_one, whole.loss.node
    # A teacher starts as a copy of its student, so that its first update leaves its values as they were.
    rules.per_call = whole.written - whole.changes.keys()
    for name, change in whole.changes.items():
        if all(name in half.changes and same(half.changes[name], change) for half in halves):
            rules.per_call.add(name)
    for name, number in whole.numbers.items():
        numbers = [half.numbers.get(name, math.nan) for half in halves]
        if all(same(each.numbers.get(name), each.loss.value) for each in (whole, *halves)):
            rules.losses.add(name)
        elif number and math.isclose(sum(numbers), number, rel_tol=tolerance):
            rules.summed.add(name)
    return rules


def _fit(
    terms: dict[str, tuple[_Reading, list[_Reading]]], sizes: list[int], tolerance: float, counts_vary: bool
) -> Rules:
    """`terms` holds each term's reading on the whole, and on the halves."""
    rules = Rules()
    for key, (whole, parts) in terms.items():
        kind, error = _best_kind(whole, parts, sizes, tolerance)
        is_fixed = kind is Kind.COUNTED and not counts_vary and _follows_sizes(parts, sizes)
        rules.kinds[key] = Kind.SAMPLES if is_fixed else kind
        if error > tolerance:
            rules.problem = (
                "the loss of a batch does not follow from the losses of its halves, "
                "as when it pairs samples or uses statistics of the batch"
            )
    return rules


def _best_kind(whole: _Reading, parts: list[_Reading], sizes: list[int], tolerance: float) -> tuple[Kind, float]:
    """The kind under which the parts come nearest to the whole, and the relative error that is left."""
    weights = {Kind.SAMPLES: [size / sum(sizes) for size in sizes], Kind.SUM: [1.0] * len(parts)}
    counts = [part.count or 0.0 for part in parts]
    if whole.count and math.isclose(sum(counts), whole.count, rel_tol=max(tolerance, 1e-4)):
        weights = {Kind.COUNTED: [count / sum(counts) for count in counts]} | weights

    def error(kind: Kind) -> float:
        values = [weight * part.value for weight, part in zip(weights[kind], parts, strict=True) if weight]
        scale = max(abs(whole.value), sum(map(abs, values)))
        if not all(map(math.isfinite, values)):
            return math.inf
        return abs(sum(values) - whole.value) / scale if scale else 0.0

    # A term that happens to be zero fits them all, and keeps what its graph suggests. A sum that is as long
    # for fewer samples is not over them, such as a penalty on weights that start at zero.
    is_over_others = whole.addends and all(part.addends == whole.addends for part in parts)
    likely = Kind.SAMPLES if is_over_others else whole.likely
    kinds = sorted(weights, key=lambda kind: kind is not likely)
    best = next((kind for kind in kinds if error(kind) <= tolerance), None) or min(kinds, key=error)
    return best, error(best)


def _follows_sizes(parts: list[_Reading], sizes: list[int]) -> bool:
    per_sample = [(part.count or 0) / size for part, size in zip(parts, sizes, strict=True)]
    return math.isclose(min(per_sample), max(per_sample), rel_tol=1e-4)
