"""Which seeds are really different. A project that seeds itself can make several of ours train alike."""

from collections import defaultdict

from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import Result


def seed_of(run: Result) -> int:
    return int(run.config.get("seed") or 0)


def distinct_seeds(runs: list[Result]) -> list[int]:
    """For each run of one configuration, the lowest seed among those with the same digest."""
    lowest: dict[str | None, int] = {}
    for run in sorted(runs, key=seed_of):
        if run.seed_digest:
            lowest.setdefault(run.seed_digest, seed_of(run))
    return [lowest.get(run.seed_digest, seed_of(run)) for run in runs]


def same_seed_notes(runs: list[Result]) -> list[Note]:
    """`runs` are of one configuration."""
    alike = defaultdict(set)
    for run, seed in zip(runs, distinct_seeds(runs), strict=True):
        alike[seed].add(seed_of(run))
    return [
        Note(
            f"seed={','.join(map(str, sorted(seeds)))} trained alike, so they count as one seed. "
            "Vary the seed that the project sets for itself.",
            NoteKind.SAME_SEED,
        )
        for seeds in alike.values()
        if len(seeds) > 1
    ]
