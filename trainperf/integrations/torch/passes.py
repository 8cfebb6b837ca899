"""Give each of the script's DataLoaders the settings, and tell passes that train from those that validate."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, RandomSampler

if TYPE_CHECKING:
    from trainperf.integrations.torch.training import Training

_MAX_LOOK_AHEAD = 2  # batches


@dataclass(eq=False)
class LoaderPass:
    loader: DataLoader[Any]
    stage: str  # train or validate. It is a guess until the pass shows what is done with its batches
    length: int | None
    has_settings: bool = True
    trained: int = 0  # batches
    is_open: bool = True


@dataclass
class _Prepared:
    original: DataLoader[Any]
    loader: Any
    stage: str
    step: int  # at which it was prepared


class Passes:
    def __init__(self, training: Training) -> None:
        self.training, self.run, self.watcher = training, training.run, training.watcher
        self.latest: LoaderPass | None = None  # the one that has given a batch since the last training batch began
        self.train: LoaderPass | None = None  # the latest that has trained
        self.epoch = 0
        self.unused = 0  # the batches that have been loaded since a model was last called
        # To the loader manager this is the epoch: it lets go of loaders from an earlier one when it prepares another.
        self.generation, self._generations = 0, {"train": 0, "validate": 0}
        self._prepared: dict[int, _Prepared] = {}
        self._open: weakref.WeakSet[LoaderPass] = weakref.WeakSet()
        self._trained_on: list[Any] = []  # the latest datasets
        self._validated_on: dict[int, int] = {}  # by dataset: the epoch in which it first was

    @property
    def is_validating(self) -> bool:
        return self.latest is not None and self.latest.stage != "train"

    @property
    def are_open(self) -> bool:
        return any(each.is_open for each in self._open)

    def start(self, loader: DataLoader[Any], iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        this = LoaderPass(loader, self._guess_stage(loader), _length(loader))
        self.training.before_load(this, is_first=True)
        if this.stage != "train":
            this.has_settings = self._may_validate_with_settings(loader)

        def start() -> Iterator[Any]:
            return iterate(self._prepare(this) if this.has_settings else loader)

        with self.watcher.paused():  # so are the workers, for good
            iterator = self.training.loop.around_pass(this, start)
        self._open.add(this)
        self.unused = 0
        return _PassIterator(self, this, iterator)

    def note_training(self, this: LoaderPass) -> None:
        """A backward pass has followed one of its batches."""
        if not this.trained:
            self.epoch += self.train is not None and (self.train.loader is this.loader or not self.train.is_open)
            this.stage, self.train = "train", this
            self._trained_on = [this.loader.dataset, *self._trained_on[:7]]
            # Any other that was taken for a training loader has only been looked at.
            in_use = [each.loader for each in self._open if each.stage == "train" and each.is_open]
            originals = self.run.loaders.originals
            kept = [each for each in originals.get("train", []) if any(each.dataset is x.dataset for x in in_use)]
            originals["train"] = kept or [this.loader]
        this.trained += 1

    def _guess_stage(self, loader: DataLoader[Any]) -> str:
        if not torch.is_grad_enabled():
            return "validate"
        if self.train and not self.watcher.is_in_train_mode:  # it may call `train()` in each step
            return "train" if any(loader.dataset is each for each in self._trained_on) else "validate"
        if id(loader.dataset) in self._validated_on and not any(loader.dataset is each for each in self._trained_on):
            return "validate"
        return "train" if self.watcher.is_in_train_mode or isinstance(loader.sampler, RandomSampler) else "validate"

    def note_validation(self, this: LoaderPass) -> None:
        """The model has been run on one of its batches, and no backward pass has followed."""
        if this.stage == "train" and not this.trained:
            this.stage = "validate"
            self._validated_on.setdefault(id(this.loader.dataset), self.epoch)

    def _may_validate_with_settings(self, loader: DataLoader[Any]) -> bool:
        """Tuned settings reach the validation between epochs, and no evaluation before or after the training."""
        first = self._validated_on.setdefault(id(loader.dataset), self.epoch)
        return not self.run.settings.tuned or (self.training.is_prepared and (self.epoch == 0 or first < self.epoch))

    def _prepare(self, this: LoaderPass) -> Any:
        known, stage = self._prepared.get(id(this.loader)), this.stage
        if known and stage in (known.stage, "validate"):
            return known.loader
        # A script may make its loaders anew in each epoch, and the workers of the old ones must end.
        in_use = {id(each.loader) for each in self._open if each.is_open}
        alike = {key: each for key, each in self._prepared.items() if each.stage == stage}
        if any(each.step != self.training.monitor.steps for each in alike.values()) and in_use.isdisjoint(alike):
            self._generations[stage] += 1
            self._prepared = {key: each for key, each in self._prepared.items() if key not in alike}
        replace, self.generation = self.training.loop.replace_loader, self._generations[stage]
        loader = self.run.prepare_dataloader(replace(this.loader) if replace else this.loader, stage)
        self._prepared[id(this.loader)] = _Prepared(this.loader, loader, stage, self.training.monitor.steps)
        return loader


class _PassIterator:
    def __init__(self, passes: Passes, this: LoaderPass, inner: Iterator[Any]) -> None:
        self._passes, self._this, self._inner = passes, this, inner

    def __iter__(self) -> _PassIterator:
        return self

    def __len__(self) -> int:
        return len(self._this.loader)

    def __getattr__(self, name: str) -> Any:
        """Loaders that save their position reach into their iterator."""
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __del__(self) -> None:
        self._this.is_open = False

    def __next__(self) -> Any:
        watcher, this = self._passes.watcher, self._this
        training = watcher.training
        if not (training and watcher.is_listening) or watcher.in_call:  # as in a thread that loads ahead
            return next(self._inner)
        training.before_load(this)
        watcher.is_paused = True
        try:
            batch = next(self._inner)
        except StopIteration:
            this.is_open = False
            if training.passes.unused > _MAX_LOOK_AHEAD and not watcher.trainer:  # as for statistics of the data
                training.passes.latest = None
            raise
        finally:
            watcher.is_paused = False
        training.passes.latest = this
        training.passes.unused += 1
        return batch


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
