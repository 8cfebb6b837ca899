"""Close and deliver the trials that a killed command left behind."""

import contextlib
from pathlib import Path

from trainperf._utils.files import read_json
from trainperf.records.trial import OUTCOME_FILE, Result
from trainperf.tracking.secrets import secrets_in
from trainperf.tracking.store import is_same_store
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import RUNS_FOLDER, TrialFolder, open_folders


def adopt_abandoned(store_name: str, paths: list[Path]) -> list[TrialFolder]:
    """Take over the trials that dead commands did not finish uploading to this store, and give each a result."""
    folders = []
    for folder in filter(None, map(TrialFolder.adopt, dict.fromkeys(paths))):
        if not is_same_store(folder.store, store_name):
            folder.release(delivered=False)
            continue
        if folder.result() is None:
            folder.finish(
                outcome_or_failure(folder, "interrupted", "The command that ran it was killed."), secrets_in({})
            )
        folders.append(folder)
    return folders


def deliver_abandoned(tracker: Tracker) -> None:
    """For commands that only read the store, so that they do not show a dead run as running."""
    for folder in adopt_abandoned(tracker.name, open_folders(Path(RUNS_FOLDER).resolve())):
        delivered = False
        with contextlib.suppress(Exception):  # it stays on disk for the next command
            tracker.deliver(folder)
            delivered = True
        folder.release(delivered)


def outcome_or_failure(folder: TrialFolder, status: str, reason: str) -> Result:
    """The trial's own outcome if it finished just before its supervisor stopped, and else this failure."""
    content = read_json(folder.path / OUTCOME_FILE)
    return Result.from_json(content) if content and content["status"] == "ok" else Result(status=status, reason=reason)
