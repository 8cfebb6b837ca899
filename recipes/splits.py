"""Set aside part of a dataset for validation."""

from collections import defaultdict
from collections.abc import Sequence

from trainperf._utils.fingerprint import digest


def held_out(contents: Sequence[str], fraction: float, labels: Sequence[str] | None = None) -> list[bool]:
    """Whether each sample is for validation: `fraction` of each label's, and at least one, but never its last.

    The choice follows from the samples' contents alone. Copies of a sample stay on one side, and neither a seed nor
    another order of the rows moves a sample that a saved model was trained on into validation.
    """
    label_of: dict[str, str] = {}
    for content, label in zip(contents, labels or [""] * len(contents), strict=True):
        label_of[content] = min(label, label_of.get(content, label))
    by_label = defaultdict(list)
    for content, label in label_of.items():
        by_label[label].append(content)
    chosen = set()
    for members in by_label.values():
        count = min(len(members) - 1, max(1, round(fraction * len(members)))) if 0 < fraction < 1 else 0
        chosen.update(members if fraction >= 1 else sorted(members, key=digest)[:count])
    return [content in chosen for content in contents]
