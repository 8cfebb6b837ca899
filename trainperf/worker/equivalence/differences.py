"""Compare two trajectories, allowing for what rounding does to this model."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from trainperf.measure.sketch import Sketches, minus, norms, relative_error, total_norm
from trainperf.worker.equivalence.trajectory import Trajectory

# The relative error that each format explains on any model: in the first gradients, and in what comes after.
_FIRST = {"fp32": 1e-4, "tf32": 0.01, "fp16": 0.01, "bf16": 0.05}
_LATER = {"fp32": 2e-3, "tf32": 0.05, "fp16": 0.05, "bf16": 0.15}
# The error may also be this many times what noise does to plain Lightning.
_MARGIN = 10
# Early in a warm-up, a weight moves by little more than its own rounding.
_WEIGHT_ROUNDING = 8 * 2**-24


class Aspect(Enum):
    FAILURE = auto()
    BATCH = auto()
    HOOKS = auto()
    GRADIENTS = auto()
    RANKS = auto()
    RATES = auto()
    WEIGHTS = auto()
    BUFFERS = auto()
    SAMPLES = auto()
    ORDER = auto()
    VARIETY = auto()
    CONTENT = auto()


@dataclass
class Difference:
    aspect: Aspect
    text: str


def gradient_error(tried: Trajectory, plain: Trajectory) -> float:
    return relative_error(tried.gradients[0], plain.gradients[0]) if tried.gradients and plain.gradients else math.nan


def first_difference(
    plain: Trajectory, tried: Trajectory, precision: str, noisy: Sequence[Trajectory] = (), margin: float = _MARGIN
) -> Difference | None:
    """`noisy` are plain runs with noise on their weights. What differs in them too does not count."""
    return next(_differences(plain, tried, precision, noisy, margin), None)


def _differences(
    plain: Trajectory, tried: Trajectory, precision: str, noisy: Sequence[Trajectory], margin: float
) -> Iterator[Difference]:
    if plain.batch and tried.batch and plain.batch != tried.batch:
        yield Difference(Aspect.BATCH, f"The global batch is {tried.batch}, and {plain.batch} in plain Lightning")
    if plain.calls != tried.calls and all(run.calls == plain.calls for run in noisy):
        yield Difference(Aspect.HOOKS, _describe_calls(plain, tried))
    # A plateau scheduler decides by a comparison, which rounding can tip. The trainings then diverge.
    rates_may_part = plain.has_plateau and precision != "fp32"
    for step, (ours, reference) in enumerate(zip(tried.gradients, plain.gradients, strict=False)):
        if not _same_rates(tried.rates[step], plain.rates[step]):
            if not rates_may_part and all(run.rates[: step + 1] == plain.rates[: step + 1] for run in noisy):
                yield from _between_ranks(plain, tried)
                rates = f"{_shown(tried.rates[step])}, and {_shown(plain.rates[step])} in plain Lightning"
                yield Difference(Aspect.RATES, f"The learning rate at step {step + 1} is {rates}")
            return
        noise = [run.gradients[step] for run in noisy if step < len(run.gradients)]
        if _excess(ours, reference, noise, margin) > (_LATER if step else _FIRST)[precision]:
            where = f" at step {step + 1}" if step else ""
            text = (
                f"Gradients differ from plain Lightning's by {relative_error(ours, reference):.2g} of their size{where}"
            )
            yield from _between_ranks(plain, tried) if step else ()
            yield Difference(Aspect.GRADIENTS, text)
    yield from _between_ranks(plain, tried)
    rounding = {name: _WEIGHT_ROUNDING * norm for name, norm in norms(plain.start).items()}
    if _excess(tried.weights, plain.weights, [run.weights for run in noisy], margin, rounding) > _LATER[precision]:
        share = relative_error(tried.weights, plain.weights)
        yield Difference(
            Aspect.WEIGHTS, f"Weights differ from plain Lightning's by {share:.2g} of the distance trained"
        )
    # By kind, since a count of batches would dwarf the running means.
    for kind in sorted({name.rpartition(".")[2] for name in plain.buffers | tried.buffers}):
        ours, reference, *noise = (
            {name: moved for name, moved in run.buffers.items() if name.rpartition(".")[2] == kind}
            for run in (tried, plain, *noisy)
        )
        if _excess(ours, reference, noise, margin) > _LATER[precision]:
            share = relative_error(ours, reference)
            text = f"The buffer {kind} differs from plain Lightning's by {share:.2g} of its change"
            yield Difference(Aspect.BUFFERS, text)


def _excess(
    tried: Sketches, plain: Sketches, noisy: list[Sketches], margin: float, rounding: dict[str, float] | None = None
) -> float:
    """The relative error that is left once each tensor is allowed its own noise.

    Adam turns the rounding in a gradient that should be zero into full steps. That must not excuse other tensors.
    """
    noise = [norms(minus(run, plain)) for run in noisy]
    left = []
    for name, distance in norms(minus(tried, plain)).items():
        allowed = max([(rounding or {}).get(name, 0), *(margin * each.get(name, 0) for each in noise)])
        if math.isfinite(allowed) and (name not in plain or math.isfinite(total_norm({name: plain[name]}))):
            left.append(max(0, distance - allowed) if math.isfinite(distance) else math.inf)
    return math.hypot(*left) / (total_norm(plain) or 1)


def _shown(rates: list[float]) -> str:
    return "/".join(dict.fromkeys(f"{rate:.3g}" for rate in rates))


def _same_rates(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-3) for a, b in zip(first, second, strict=True)
    )


def _between_ranks(plain: Trajectory, tried: Trajectory) -> Iterator[Difference]:
    if _how_ranks_differ(tried) and not _how_ranks_differ(plain):
        yield Difference(Aspect.RANKS, f"The ranks end with different {_how_ranks_differ(tried)}")


def _how_ranks_differ(run: Trajectory) -> str | None:
    if any(rates != run.rates for _, rates in run.other_ranks):
        return "learning rates"
    return (
        "weights"
        if any(relative_error(weights, run.weights) > _FIRST["fp32"] for weights, _ in run.other_ranks)
        else None
    )


def _describe_calls(plain: Trajectory, tried: Trajectory) -> str:
    expected, counts = (Counter(call.hook for call in run.calls) for run in (plain, tried))
    for hook in expected | counts:
        if counts[hook] != expected[hook]:
            return f"{hook} runs {counts[hook]} times, and {expected[hook]} times in plain Lightning"
    ours, reference = next(pair for pair in itertools.zip_longest(tried.calls, plain.calls) if pair[0] != pair[1])
    return (
        f"{ours.hook} runs at step {ours.step} and batch {ours.batch}, where plain Lightning runs "
        f"{reference.hook} at step {reference.step} and batch {reference.batch}"
    )
