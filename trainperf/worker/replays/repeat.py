"""Reach a second epoch at once, for a setting that gains only on samples that it has seen."""

from trainperf.core.monitor import Monitor


def repeat_first_batches(monitor: Monitor) -> None:
    """Call it before the run begins."""
