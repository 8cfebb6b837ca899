"""Load stored runs, and compare them."""

import warnings

from trainperf.analysis.comparison import Comparison
from trainperf.analysis.grouping import compare_runs
from trainperf.errors import ConfigError
from trainperf.records.trial import Result
from trainperf.tracking import history, store
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.uploads import deliver_abandoned


def tracker_for(names: list[str], tracking_uri: str | None) -> Tracker | None:
    """None if every source is a file, so that no store is needed."""
    if all(map(history.is_file, names)):
        return None
    try:
        tracker = Tracker(store.resolve_uri(tracking_uri), create=False, warn=warnings.warn)
    except ConfigError:
        for name in (name for name in names if name.endswith(".json") and not history.is_file(name)):
            raise ConfigError(f"There is no file {name}.") from None
        raise
    deliver_abandoned(tracker)
    return tracker


def compare_sources(
    tracker: Tracker | None,
    names: list[str],
    results: list[Result],
    *,
    baseline: str | None,
    target: float | None,
    limits: dict[str, float],
    goal: str | None,
) -> Comparison:
    """`names` are experiments, run ids and files. Among run ids, the first is the baseline."""
    sources = history.load_sources(names, tracker)
    if sources and not baseline:
        name, runs = sources[0]
        if name == history.BY_RUN_ID and runs[0].status == "ok":
            baseline = runs[0].run_id
    if results:
        sources.append(("", results))
    return compare_runs(sources, baseline, target, limits, goal)
