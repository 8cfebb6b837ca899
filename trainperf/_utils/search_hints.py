"""What a field of Settings tells `tune` about itself."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any


class Arithmetic(IntEnum):
    """How far a setting can change the numbers that a step computes. The quality check suspects the highest first."""

    UNCHANGED = 0
    ROUNDING = 1  # the same operations, in another order
    KERNELS = 2  # other implementations of them
    DATA = 3  # other input values
    MATHS = 4  # other operations, or another precision


class Stage(Enum):
    """When a setting is tried. The input goes before the model where it is the bottleneck."""

    MODEL = "model"
    INPUT = "input"
    MINOR = "minor"
    LAST = "last"


@dataclass(frozen=True)
class Searched:
    """`tune` tries these values. Without any, `analysis.space` computes them from the run."""

    stage: Stage
    arithmetic: Arithmetic
    values: tuple[Any, ...] = ()


@dataclass(frozen=True)
class LeftOut:
    """`tune` leaves the setting to the user."""

    reason: str
