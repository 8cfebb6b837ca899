"""Count a dataset's files that are not used, by reason, to tell the user."""

from collections import Counter

_MAX_REASONS, _MAX_EXAMPLES = 8, 3


class SkippedFiles:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, name: str, reason: str) -> None:
        self._counts[reason] += 1
        self._examples[reason] = sorted([*self._examples.get(reason, []), name])[:_MAX_EXAMPLES]

    def sentence(self) -> str:
        parts = []
        for reason, count in sorted(self._counts.items(), key=lambda item: (-item[1], item[0]))[:_MAX_REASONS]:
            more = ", ..." if count > _MAX_EXAMPLES else ""
            parts.append(f"{count:,} {reason} ({', '.join(self._examples[reason])}{more})")
        if len(self._counts) > _MAX_REASONS:
            parts.append("and others")
        return f"Files left out: {self.count:,}" + (f", of which {'; '.join(parts)}." if parts else ".")
