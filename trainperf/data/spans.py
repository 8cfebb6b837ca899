"""Where a batch is cut: into micro-batches, and for the experiment on how its loss adds up."""

from itertools import pairwise

# The start and the end of a run of samples in a batch.
Span = tuple[int, int]
# Without micro-batches, the experiment takes this many samples at most.
_EXPERIMENT_SAMPLES = 8


def even_spans(samples: int, pieces: int) -> list[Span]:
    return list(pairwise(-(-samples * piece // pieces) for piece in range(pieces + 1)))


def micro_spans(samples: int, micro: int | None) -> list[Span]:
    return even_spans(samples, -(-samples // micro) if micro else 1)


def experiment_spans(samples: int, micro: int | None, attempt: int = 0) -> list[Span]:
    """A few samples, other ones in each attempt, and their two halves. Nothing if there are too few."""
    size = min(samples, max(2, micro or _EXPERIMENT_SAMPLES))
    first = attempt * size
    if size < 2 or first + size > samples:
        return []
    return [(first + start, first + stop) for start, stop in ((0, size), *even_spans(size, 2))]


def spans_to_collate(micro: int | None, samples: int, is_first: bool) -> list[Span]:
    spans = micro_spans(samples, micro) + (experiment_spans(samples, micro) if is_first else [])
    return [span for span in dict.fromkeys(spans) if span != (0, samples)]
