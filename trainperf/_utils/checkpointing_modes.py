"""The values of `checkpointing`, and what each means for each block."""

import re
from typing import Any

from trainperf._utils.values import choice

_NAMED = choice("none", "ops", "selective", "full", "auto", aliases=dict.fromkeys(("true", "yes", "on"), "full"))
# What `auto` settles on: so many blocks recomputed in full, and then so many that recompute their cheap operators.
_COUNTS = re.compile(r"(\d{1,5})full\+(\d{1,5})ops")


def parse(value: Any) -> str:
    text = str(value).strip().lower()
    return text if _COUNTS.fullmatch(text) else _NAMED(value)


def block_modes(value: str, blocks: int) -> list[str]:
    """`none`, `ops` or `full` for each block. The first blocks go first, since their activations are held longest."""
    if counts := _COUNTS.fullmatch(value):
        return (["full"] * int(counts[1]) + ["ops"] * int(counts[2]) + ["none"] * blocks)[:blocks]
    if value == "selective":
        return ["none" if position % 2 else "full" for position in range(blocks)]
    return [value] * blocks


def ladder(blocks: int) -> list[str]:
    """From the least memory to the least recomputation, a block at a time. `ops` saves the most for its time."""
    in_full = [f"{count}full+{blocks - count}ops" for count in range(blocks - 1, 0, -1)]
    cheap = [f"0full+{count}ops" for count in range(blocks - 1, 0, -1)]
    return ["full", *in_full, "ops", *cheap, "none"]
