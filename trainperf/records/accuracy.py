"""One scale for the accuracies of runs that are set against each other."""

import shlex

from trainperf.records import metrics
from trainperf.records.trial import Result, program_of


def on_one_scale(results: list[Result]) -> list[Result]:
    """Rescale, in place, the runs whose percentage never passed 1 and so looked like a share. Returns those.

    Such a run shows itself by another of the same code, whose accuracy did pass 1.
    """
    in_percent = [result for result in results if result.logs_percent]
    rescaled = []
    for result in results:
        is_unscaled = not result.logs_percent and metrics.VAL_ACCURACY in result.metrics
        if is_unscaled and any(_same_code(result, other) for other in in_percent):
            result.logs_percent = True
            result.metrics = result.metrics | {metrics.VAL_ACCURACY: result.metrics[metrics.VAL_ACCURACY] / 100}
            if result.metric == metrics.VAL_ACCURACY:
                result.curve = [[samples, seconds, value / 100] for samples, seconds, value in result.curve]
            rescaled.append(result)
    return rescaled


def _same_code(first: Result, second: Result) -> bool:
    return _program(first) == _program(second) and not first.changed_inputs(second, "code")


def _program(result: Result) -> tuple[object, object]:
    if command := result.config.get("command"):
        return "command", program_of(shlex.split(command))
    return result.config.get("recipe"), result.config.get("recipe.target")
