"""Keep the resize with which an albumentations pipeline begins.

Its Compose is never taken apart. It later resizes an image that has the size already, which changes nothing.
"""

import copy
from typing import Any

_RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")


def is_albumentations(value: Any) -> bool:
    return type(value).__module__.startswith("albumentations.")


def leading_resize(transform: Any) -> Any:
    """The first step of a Compose, if that always resizes to one size and there are no boxes or points to move."""
    if not is_albumentations(transform) or type(transform).__name__ != "Compose":
        return None
    if transform.p < 1 or transform.processors or not transform.transforms:
        return None
    first = transform.transforms[0]
    has_one_size = isinstance(getattr(first, "max_size", None), int | None)
    return (
        first
        if is_albumentations(first) and type(first).__name__ in _RESIZES and first.p >= 1 and has_one_size
        else None
    )


def presized(resize: Any, targets: dict[str, Any]) -> dict[str, Any]:
    """By a copy, so that the generators of the pipeline stay as they are."""
    return copy.deepcopy(resize)(**targets) if targets.keys() <= {"image", "mask"} else targets
