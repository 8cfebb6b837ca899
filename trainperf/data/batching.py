"""How a batch is divided: over ranks, and into micro-batches."""

from itertools import pairwise
from typing import NamedTuple

from trainperf.records.rules import divisors

# The start and stop of consecutive samples in a batch.
Span = tuple[int, int]
_EXPERIMENT_SAMPLES = 8  # where no micro-batch size is set


class Share(NamedTuple):
    """The number of samples in a batch, without padding: on this rank, and on all ranks together."""

    samples: int
    total: int


def micro_spans(samples: int, micro_batch_size: int | None) -> list[Span]:
    """Micro-batches of about equal size."""
    return _even_spans(samples, -(-samples // micro_batch_size) if micro_batch_size else 1)


def experiment_spans(samples: int, micro_batch_size: int | None, attempt: int = 0) -> list[Span]:
    """A few samples and their two halves, on which to test how a loss adds up. Empty if the batch has too few.

    Each attempt takes other samples.
    """
    size = min(samples, max(2, micro_batch_size or _EXPERIMENT_SAMPLES))
    first = attempt * size
    if size < 2 or first + size > samples:
        return []
    return [(first + start, first + stop) for start, stop in ((0, size), *_even_spans(size, 2))]


def spans_to_collate(micro_batch_size: int | str | None, samples: int, is_first_batch: bool) -> list[Span]:
    """The parts of a batch that the step may ask for. While the size is "auto", that is one of each possible size."""
    size = micro_batch_size if isinstance(micro_batch_size, int) else None
    spans = micro_spans(samples, size)
    if is_first_batch:
        spans += experiment_spans(samples, size)
        spans += [(0, divisor) for divisor in divisors(samples)] if micro_batch_size == "auto" else []
    return [span for span in dict.fromkeys(spans) if span != (0, samples)]


def _even_spans(samples: int, count: int) -> list[Span]:
    return list(pairwise(-(-samples * i // count) for i in range(count + 1)))
