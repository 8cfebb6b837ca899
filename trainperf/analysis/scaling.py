"""How well a run on several ranks uses them."""

from trainperf.analysis.shapes import shape_difference
from trainperf.records import metrics
from trainperf.records.trial import Result

_PARALLELISM = ("devices", "num_nodes", "strategy", "tensor_parallel")


def scaling_efficiency(result: Result, others: list[Result]) -> float | None:
    """Throughput over that of as many single devices, if the same trial was also run on one."""

    def rest(run: Result) -> dict[str, object]:
        return {key: value for key, value in run.config.items() if key not in _PARALLELISM}

    def timed(run: Result) -> bool:
        return run.status == "ok" and metrics.SAMPLES_PER_S in run.metrics

    if not timed(result) or result.ran.ranks == 1:
        return None
    singles = [
        run.metrics[metrics.SAMPLES_PER_S]
        for run in others
        if timed(run) and run.ran.ranks == 1 and rest(run) == rest(result) and not shape_difference(run, result)
    ]
    if not singles:
        return None
    return round(result.metrics[metrics.SAMPLES_PER_S] / (result.ran.ranks * sum(singles) / len(singles)), 4)
