"""Put the accuracies of runs that are compared on one scale, from 0 to 1."""

import shlex

from trainperf.records import metrics
from trainperf.records.trial import Result, program_of


def on_one_scale(results: list[Result]) -> list[Result]:
    """Rescale, in place, the runs that log percent but never passed 1%, and return them.

    Alone, such a run looks as if it logged a fraction. Another run of the same code, which passed 1, shows the unit.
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
