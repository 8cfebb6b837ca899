"""Close and deliver the trials that a killed command left behind."""

import contextlib
from pathlib import Path

from trainperf._utils.files import read_json
from trainperf.records.trial import OUTCOME_FILE, Result
from trainperf.tracking.secrets import secrets_in
from trainperf.tracking.store import is_same_store
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import RUNS_FOLDER, Spool, open_folders


def abandoned(store_name: str, folders: list[Path]) -> list[Spool]:
    """The trials that dead commands left undelivered to this store, each given a result if it had none."""
    spools = []
    for spool in filter(None, map(Spool.adopt, dict.fromkeys(folders))):
        if not is_same_store(spool.store, store_name):
            spool.release(delivered=False)
            continue
        if spool.result() is None:
            spool.finish(left_behind(spool, "interrupted", "The command that ran it was killed."), secrets_in({}))
        spools.append(spool)
    return spools


def deliver_abandoned(tracker: Tracker) -> None:
    """For commands that only read: they too must not show a dead run as running."""
    for spool in abandoned(tracker.name, open_folders(Path(RUNS_FOLDER).resolve())):
        delivered = False
        with contextlib.suppress(Exception):  # it stays on disk for the next command
            tracker.deliver(spool)
            delivered = True
        spool.release(delivered)


def left_behind(spool: Spool, status: str, reason: str) -> Result:
    """A trial may have finished just before its supervisor stopped."""
    content = read_json(spool.folder / OUTCOME_FILE)
    return Result.from_json(content) if content and content["status"] == "ok" else Result(status=status, reason=reason)
