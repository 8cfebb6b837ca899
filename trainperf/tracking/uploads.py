"""Get every trial into MLflow in the end, through outages and after a command was killed."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainperf.errors import TrainperfError
from trainperf.records.trial import RESULT_FILE, Result
from trainperf.tracking import store
from trainperf.tracking.secrets import secrets_in
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import RUNS_FOLDER, TrialFolder, open_folders


class Uploads:
    """The trials of one command that MLflow does not have yet. Without a tracker, nothing is uploaded."""

    def __init__(self, tracker: Tracker | None = None) -> None:
        self.tracker = tracker
        self.pending: list[TrialFolder] = []
        self._reported_problems: set[str] = set()

    def attempt(self, action: Callable[[Tracker], Any]) -> bool:
        """Whether the action succeeded. An MLflow outage is reported, and must not stop the training."""
        if not (tracker := self.tracker):
            return True
        try:
            action(tracker)
        except TrainperfError:
            raise
        except Exception as error:
            if (problem := store.describe(error, tracker.uri)) not in self._reported_problems:
                self._reported_problems.add(problem)
                tracker.warn(f"Cannot log to {tracker.name}: {problem}. Training goes on; results wait on disk.")
            return False
        return True

    def deliver(self, folder: TrialFolder) -> bool:
        return self.attempt(lambda tracker: tracker.deliver(folder))

    def attach(self, path: Path, results: list[Result]) -> None:
        for run_id in filter(None, (result.run_id for result in results)):
            self.attempt(functools.partial(Tracker.attach, run_id=run_id, path=path))

    def deliver_finished(self, results: list[Result]) -> None:
        """Each of `results` that is delivered gets its run id."""
        # The newest first: one that the store refuses must not hold up those after it.
        for folder in reversed([folder for folder in self.pending if (folder.path / RESULT_FILE).exists()]):
            if not self.deliver(folder):
                return
            folder.release(delivered=True)
            self.pending.remove(folder)
            for result in (result for result in results if result.folder == str(folder.path)):
                result.run_id = folder.run_id

    def recover(self, root: Path, experiment: str) -> None:
        """Deliver what killed commands left under `root`, or anywhere on this machine for this experiment."""
        assert self.tracker
        with store.refusing_on_error(self.tracker.uri):
            elsewhere = self.tracker.running_here(experiment)
        self.pending += _adopt_abandoned(self.tracker.name, [*open_folders(root), *elsewhere])
        self.deliver_finished([])

    def close(self, results: list[Result]) -> None:
        """Try once more, and leave the rest to the next command."""
        try:
            self.deliver_finished(results)
        finally:
            for folder in self.pending:
                folder.release(delivered=False)
        if self.pending and self.tracker:
            count = len(self.pending)
            self.tracker.warn(f"Results not yet in MLflow: {count}. The next command run here delivers them.")


def deliver_abandoned(tracker: Tracker) -> None:
    """For commands that only read the store, so that they do not show a dead run as running."""
    for folder in _adopt_abandoned(tracker.name, open_folders(Path(RUNS_FOLDER).resolve())):
        delivered = False
        with contextlib.suppress(Exception):  # it stays on disk for the next command
            tracker.deliver(folder)
            delivered = True
        folder.release(delivered)


def _adopt_abandoned(store_name: str, paths: list[Path]) -> list[TrialFolder]:
    """Take over the trials that dead commands did not finish uploading to this store, and give each a result."""
    folders = []
    for folder in filter(None, map(TrialFolder.adopt, dict.fromkeys(paths))):
        if not store.is_same_store(folder.store, store_name):
            folder.release(delivered=False)
            continue
        if folder.result() is None:
            outcome = folder.outcome_or_failure("interrupted", "The command that ran it was killed.")
            folder.finish(outcome, secrets_in({}))
        folders.append(folder)
    return folders
