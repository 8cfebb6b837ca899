"""Cache the samples of a dataset whose reads are a function of its state and of files, and of nothing else.

Each sample is watched as it is first read. The state is fingerprinted for each batch, and a sample's files are looked
up whenever it is served, so a change to either counts at once.
"""

import operator
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from trainperf._utils.rng import RNGState
from trainperf.data import fallback
from trainperf.data.cache.dependencies import hidden_state, track_dependencies
from trainperf.data.cache.log import Records, current_version
from trainperf.data.cache.serialize import deserialize, serialize
from trainperf.data.cache.state import DatasetState
from trainperf.data.compare import difference
from trainperf.data.probing import read_samples
from trainperf.errors import describe_error


class NotCacheable(Exception):
    """Whole samples cannot be cached. The message is a clause whose subject is the dataset."""


class SampleCache:
    def __init__(self, dataset: Any, records: Records) -> None:
        self.dataset, self.records = dataset, records
        self.misses = 0
        self.refusal: str | None = None
        self._has_changed_itself = False
        self._inspected: str | None = None  # the version of the state in which nothing was hidden
        # Of the user's source files. One that is edited during the run no longer holds the code that runs.
        self.code_files: dict[str, Any] = {}

    def refresh(self) -> None:
        self.records.refresh()

    def read(self, keys: Sequence[Any]) -> Any:
        """All from the cache, or else all from the dataset, since a read that is not known yet may change the rest."""
        if self.refusal:
            self._give_up(self.refusal)
        # Before the first fingerprint, which would go through all of a Trainer or of an array on disk.
        if self._inspected is None and (reason := hidden_state(self.dataset)):
            self._give_up(reason)
        try:
            state = DatasetState(self.dataset)
        except Exception as error:
            self._give_up(f"cannot be fingerprinted: {describe_error(error)}")
        if self._inspected not in (None, state.version) and (reason := hidden_state(self.dataset)):
            self._give_up(reason)
        version = self._inspected = state.version
        if not all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in keys):
            self._give_up("is not read by integer indices")
        stored = [self._stored(key, version) for key in keys]
        if all(stored):
            return [deserialize(record) for record in stored]
        if self.records.is_full:
            return read_samples(self.dataset, keys)
        # These are the dataset's own samples, so if they rule the cache out, only the next batch need fall back.
        return self._read_and_store(keys, stored, state, version)

    def _stored(self, key: Any, version: str) -> bytes | None:
        record = self.records.get(_name_of(key), version)
        if record is None:
            return None
        files, code_files, sample = pickle.loads(record.data)
        is_current = all(current_version(path) == known for path, known in files.items())
        return sample if is_current and all(self._code_version(p) == v for p, v in code_files.items()) else None

    def _code_version(self, path: str) -> Any:
        if path not in self.code_files:
            self.code_files[path] = current_version(path)
        return self.code_files[path]

    def _read_and_store(self, keys: Sequence[Any], stored: list[Any], state: DatasetState, version: str) -> list[Any]:
        rng, records, changed = RNGState(torch.device("cpu")), {}, []
        samples: list[Any] = []
        for key, known in zip(keys, stored, strict=True):
            if len(samples) == 1:  # a state that goes round in a cycle may be back at its start when the batch ends
                changed = state.differences(DatasetState(self.dataset))
            if known or self.refusal:
                samples += read_samples(self.dataset, [key])
                continue
            with track_dependencies() as dependencies:
                (sample,) = read_samples(self.dataset, [key])
            samples.append(sample)
            self.misses += 1
            data = None if dependencies.unknown else _faithful_bytes(sample)
            if data is None:
                self.refusal = dependencies.unknown or "gives samples that cannot be stored as they are"
            elif dependencies.is_settled:
                code_files = {path: self._code_version(path) for path in dependencies.code_files}
                records[_name_of(key)] = pickle.dumps((dependencies.files, code_files, data))
        if rng.changed():
            self.refusal = "draws random numbers"
        elif not self.refusal and (changed := changed or state.differences(DatasetState(self.dataset))):
            # Once is allowed, since a first read may set something up.
            self.refusal = f"changes {changed[0]} when it is read" if self._has_changed_itself else None
            self._has_changed_itself = True
        for key, record in () if self.refusal or changed else records.items():
            self.records.put(key, version, record)
        return samples

    def _give_up(self, reason: str) -> NoReturn:
        self.refusal = reason
        fallback.switch_off("cache", f"{type(self.dataset).__name__} {reason}")
        raise NotCacheable(reason)


def _name_of(key: Any) -> tuple[Any, ...]:
    """A sample may hold its key, which may be a NumPy number or a tensor."""
    return type(key), getattr(key, "dtype", None), operator.index(key)


def _faithful_bytes(sample: Any) -> bytes | None:
    try:
        data = serialize(sample)
        return None if difference(sample, deserialize(data)) else data
    except Exception:
        return None
