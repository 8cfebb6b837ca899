from typing import Any

from trainperf._utils.rng import find_generators


def generators_in(roots: Any, skip: Any = ()) -> list[Any]:
    return find_generators(roots)
