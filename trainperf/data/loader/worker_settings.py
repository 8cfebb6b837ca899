"""Apply `workers`, `prefetch` and `persistent_workers=true` to a loader, as far as nothing speaks against them."""

from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainperf.data.loader import rebuild
from trainperf.data.loader.changed_workers import ChangedWorkers, why_keep_workers
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.switches import Switches
from trainperf.errors import NoEffect
from trainperf.settings import Settings


def set_workers(
    undo: ExitStack, loader: DataLoader[Any], settings: Settings, context: LoaderContext, switches: Switches
) -> ChangedWorkers | None:
    """None if the workers are as many as the script's, and are kept no longer."""
    ledger, own_count = switches.outcome, loader.num_workers
    keeps = bool(settings.persistent_workers) and not loader.persistent_workers
    own = rebuild.worker_options(loader)
    # Under DALI these two settings are its threads and its queue, and the loader's own workers read the files.
    count, prefetch = (settings.workers, settings.prefetch) if settings.loader == "torch" else (None, None)
    count = own_count if count is None else count
    if count != own_count and not _may_change(switches, "workers", loader, count):
        count = own_count
    if keeps and not count:
        ledger.skip("persistent_workers", ledger.no_effect.get("workers", "there are no workers"))
    keeps = keeps and count > 0 and (count != own_count or _may_change(switches, "persistent_workers", loader, count))
    if count != own_count or (count and prefetch):
        rebuild.modify(undo, loader, rebuild.with_workers(loader, count, prefetch))
    rebuild.modify(undo, loader, {"persistent_workers": True} if keeps else {})
    ledger.record(persistent_workers=loader.persistent_workers)
    keys = ["workers"] * (count != own_count) + ["persistent_workers"] * keeps
    if not keys:
        return None
    workers = ChangedWorkers(loader, own, context.epoch, switches.for_workers(keys, own))
    for key in keys:
        switches.register(key, workers.switch_off)
    return workers


def _may_change(switches: Switches, key: str, loader: DataLoader[Any], count: int) -> bool:
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream and max(count, 1) != max(loader.num_workers, 1):
        reason = "would repeat or reorder the samples of an IterableDataset, since each worker runs a copy of it"
        switches.refuse(key, f"workers={count} {reason}. Leave workers unset.")
        return False
    with switches.outcome.attempt(key):
        if objection := why_keep_workers(loader, count):
            raise NoEffect(objection)
        return True
    return False
