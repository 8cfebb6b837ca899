"""How well a run on several ranks uses them."""

from trainperf import metrics
from trainperf.trial import Result

_PARALLELISM = ("devices", "num_nodes", "strategy", "tensor_parallel")
_SPEED = metrics.SAMPLES_PER_S


def ranks_of(result: Result) -> int:
    return int(result.applied.get("devices") or 1) * int(result.applied.get("num_nodes") or 1)


def scaling_efficiency(result: Result, others: list[Result]) -> float | None:
    """Throughput over that of as many single devices, if the same trial was also run on one."""

    def rest(run: Result) -> dict[str, object]:
        return {key: value for key, value in run.config.items() if key not in _PARALLELISM}

    def timed(run: Result) -> bool:
        return run.status == "ok" and _SPEED in run.metrics

    if not timed(result) or ranks_of(result) == 1:
        return None
    singles = [run.metrics[_SPEED] for run in others if timed(run) and ranks_of(run) == 1 and rest(run) == rest(result)]
    if not singles:
        return None
    return round(result.metrics[_SPEED] / (ranks_of(result) * sum(singles) / len(singles)), 4)
