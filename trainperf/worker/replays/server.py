"""Answer the supervisor's requests, from within a training that has been surveyed."""

from pathlib import Path

from trainperf.core.monitor import Monitor


class ReplayServer:
    """Create it before the run begins, since it records the first batches."""

    def __init__(self, monitor: Monitor, folder: Path, writes: bool) -> None:
        self.monitor, self.folder, self.writes = monitor, folder, writes

    def serve(self) -> None:
        """Between two steps. It ends only when the process is killed."""
