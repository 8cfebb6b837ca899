"""The loaders of one run: it prepares each as the loop asks for it, and knows what the current batch holds."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainperf._utils.world import World
from trainperf.data.batching import Share
from trainperf.data.loader import rebuild
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.interceptor import BatchInfo
from trainperf.data.loader.prepare import PreparedLoader, loader_settings, prepare_dataloader
from trainperf.errors import Unsupported
from trainperf.records.applied import Ledger
from trainperf.records.rules import split_batch


@dataclass(eq=False)
class _Change:
    """What `prepare_dataloader` did to one loader."""

    loader: Any
    unchanged_copy: DataLoader[Any] | None  # of a subclass of DataLoader, which is changed in place
    training: bool
    epoch: int
    undo: ExitStack


class LoaderManager:
    """Assign `context` anew before `prepare` if it may have changed. All changes are undone when `undo` closes."""

    def __init__(self, ledger: Ledger, undo: ExitStack, context: LoaderContext) -> None:
        self.ledger, self.settings, self.context = ledger, ledger.asked, context
        self.train = PreparedLoader(None)
        self.batch_info = BatchInfo(None)  # of the current training batch
        self.cache_fill_seconds = 0.0
        self.originals: dict[str, list[Any]] = {}  # by stage: the latest loaders, before the settings applied to them
        self._micro_batch_size = self.settings.micro_batch_size
        self._has_received = False
        self._changes: list[_Change] = []
        self._loader_counts: Counter[tuple[str, int]] = Counter()  # by stage and epoch
        undo.callback(self._undo_changes, lambda _: True)

    @property
    def micro_batch_size(self) -> int | None:
        """None if there is no limit, if `auto` has not been settled yet, or once the setting is switched off."""
        is_off = "micro_batch_size" in self.ledger.switched_off
        return self._micro_batch_size if isinstance(self._micro_batch_size, int) and not is_off else None

    @property
    def may_split(self) -> bool:
        """Whether a step may see only part of the script's batch: a micro-batch, or one rank's share."""
        return bool(self.settings.micro_batch_size or self.context.world.overrides_ranks)

    @property
    def resizes(self) -> bool:
        return bool(self.settings.batch_size or self.may_split)

    @property
    def uses_micro_batches(self) -> bool:
        return bool(self.micro_batch_size and self.train.split and self.micro_batch_size < self.train.split.micro)

    @property
    def has_custom_collate(self) -> bool:
        """If so, batches may be padded to different shapes."""
        return getattr(self.train.loader, "collate_fn", default_collate) is not default_collate

    def prepare(self, loader: Any, stage: str = "train", add_sampler: Callable[[Any], Any] | None = None) -> Any:
        """Returns the loader to iterate. `add_sampler` is how the framework would give it a DistributedSampler."""
        training, epoch = stage == "train", self.context.epoch()
        self._undo_changes(lambda change: change.training == training and change.epoch != epoch)  # it was reloaded
        if isinstance(loader, DataLoader):
            in_use = (change.unchanged_copy for change in self._changes if change.loader is loader)
            if (unchanged := next(in_use, None)) is not None:
                loader = rebuild.copy_with(unchanged)
            # Ranks that the settings added each validate on all the data, which is exact however metrics are logged.
            # Only a script that was written for several ranks expects each to predict a part.
            world = self.context.world
            if add_sampler and (not world.overrides_ranks or (stage == "predict" and world.script_ranks > 1)):
                loader = add_sampler(loader)
        settings = self.settings.with_changes(micro_batch_size=self._micro_batch_size)
        is_subclass = isinstance(loader, DataLoader) and type(loader) is not DataLoader
        is_changed_in_place = is_subclass and (
            loader_settings(settings, self.context) or self.context.world.overrides_ranks
        )
        change = _Change(
            loader, rebuild.copy_with(loader) if is_changed_in_place else None, training, epoch, ExitStack()
        )
        self._changes.append(change)
        index = self._loader_counts[stage, epoch]
        self._loader_counts[stage, epoch] += 1
        original = loader if change.unchanged_copy is None else change.unchanged_copy
        self.originals[stage] = [*self.originals.get(stage, [])[:index], original]

        predicts_all = stage == "predict" and self.context.world.original_ranks == 1
        context = replace(self.context, world=World()) if predicts_all else self.context
        prepared = prepare_dataloader(
            loader, settings, context, change.undo, stage=stage, index=index, ledger=self.ledger
        )
        self.cache_fill_seconds += prepared.cache_fill_seconds
        if training:
            self.train = prepared
            self._record_micro_batch_size()
        return prepared.loader

    def global_batch_size(self, loader: Any) -> int | None:
        """The samples that all ranks together would take from this unprepared loader for one batch."""
        return self.context.global_batch_size(self.settings, rebuild.batch_size_of(loader))

    def set_micro_batch_size(self, size: int | None) -> None:
        """Settle `micro_batch_size=auto`. A custom collate_fn makes micro-batches only in loaders prepared later."""
        self._micro_batch_size = size or self.settings.micro_batch_size
        self._record_micro_batch_size()

    def receive(self, batch: Any) -> None:
        """Call this with each training batch as it leaves the loader, before it is moved or cast."""
        if (interceptor := self.train.interceptor) is None:
            return
        info = interceptor.take(batch)
        if info is None and not self._has_received and self.ledger.skips_failures and not self.resizes:
            reason = f"{type(interceptor.loader).__name__} keeps an iterator from before the fit, or makes its own"
            for key in loader_settings(self.settings, self.context):
                self.ledger.switch_off(key, reason)
        elif info is None and not self._has_received:
            setting = next((f"{k}={v}" for k, v in loader_settings(self.settings, self.context).items()), "devices")
            raise Unsupported(
                f"{setting} cannot reach {type(interceptor.loader).__name__}, which keeps an iterator from before "
                "the fit or makes its batches itself. Start the iterator in __iter__."
            )
        self._has_received, self.batch_info = True, info or BatchInfo(batch)

    def share(self, count_samples: Callable[[], int]) -> Share:
        """The samples in the current training batch. `count_samples` is called if the loader could not tell."""
        share = self.batch_info.share
        if share and self.context.world.overrides_ranks and not rebuild.shards_itself(self.train.loader):
            return share
        samples = share.samples if share else count_samples()
        return Share(samples, samples * self.context.world.ranks)

    def _record_micro_batch_size(self) -> None:
        size, split = self.micro_batch_size, self.train.split
        if split is None:  # the training loader is yet to come, or has no batch size
            return
        if size:
            split_batch(split.batch * self.context.accumulation, size, split.ranks)  # raises unless it divides
        if size and not self.uses_micro_batches:
            self.ledger.no_effect["micro_batch_size"] = "it is the whole batch of a device"
        self.ledger.record(micro_batch_size=min(size or split.micro, split.micro))

    def _undo_changes(self, which: Callable[[_Change], bool]) -> None:
        for change in reversed(list(filter(which, self._changes))):
            self._changes.remove(change)
            change.undo.close()
