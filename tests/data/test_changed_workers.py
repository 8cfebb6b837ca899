"""`workers` and `persistent_workers` give the script's own samples, or hand the epoch back to its own loader."""

import contextlib
import functools
import io
import itertools
import os
import random
import signal
import sqlite3
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning
import numpy as np
import projects
import pytest
import torch
from helpers import trial
from loader_helpers import against_original, prepared, train_on
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from trainperf import Settings, Unsupported
from trainperf.data.loader import worker_pool
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.prepare import prepare_dataloader

RARE = 13
CALLS = 0


class Rows(Dataset):
    """`rare(self)` runs for one sample only, and what it returns is added to that sample."""

    shared = 0

    def __init__(self, rare=lambda self: 0, **attributes):
        vars(self).update(attributes, rare=rare, offset=0)

    def __len__(self):
        return 24

    def __getitem__(self, i):
        return i + self.offset + (self.rare(self) if i == RARE else 0)


def in_attribute(self):
    self.offset += 100
    return 0


def in_class(self):
    type(self).shared += 1
    return self.shared


def in_global(self):
    global CALLS
    CALLS += 1
    return CALLS


def in_closure():
    calls = 0

    def count(self):
        nonlocal calls
        calls += 1
        return calls

    return count


def in_array(self):
    self.visits[3] += 1
    return int(self.visits[3])


def in_new_attribute(self):
    self.last = getattr(self, "last", 0) + 1
    return self.last


def in_list(self):
    self.log.append(0)
    return len(self.log)


def in_record(self):
    self.records[700]["seen"] += 1
    return self.records[700]["seen"]


def in_table(self):
    self.table.loc[0, "seen"] += 1
    return int(self.table.loc[0, "seen"])


STATES = {
    "table": lambda: Rows(in_table, table=pytest.importorskip("pandas").DataFrame({"seen": [0]})),
    "bytes": lambda: Rows(in_list, log=bytearray()),
    "thread-local": lambda: Rows(lambda self: in_new_attribute(self.local), local=threading.local()),
    "counts in a list": lambda: Rows(in_array, visits=[0] * 20_000),
    "record": lambda: Rows(in_record, records=[{"seen": 0, "name": "a"} for _ in range(1000)]),
    "attribute": lambda: Rows(in_attribute),
    "class": lambda: type("Own", (Rows,), {})(in_class),
    "global": lambda: globals().update(CALLS=0) or Rows(in_global),
    "closure": lambda: Rows(in_closure()),
    "array": lambda: Rows(in_array, visits=np.zeros(5)),
    "tensor": lambda: Rows(in_array, visits=torch.zeros(10**5)),
    "new attribute": lambda: Rows(in_new_attribute),
    "long list": lambda: Rows(in_list, log=[0] * 5000),
}
# The script's number of workers, and the settings.
CHANGES = {
    "added": (0, {"workers": 2}),
    "added and kept": (0, {"workers": 1, "persistent_workers": True}),
    "removed": (2, {"workers": 0}),
    "more": (1, {"workers": 2}),
    "kept": (1, {"persistent_workers": True}),
}


def loaders(make, workers=0, **options):
    return lambda: DataLoader(make(), 4, num_workers=workers, **{"shuffle": True} | options)


def reason(ledger):
    return ledger.no_effect.get("workers") or ledger.no_effect.get("persistent_workers", "")


def _costly(values, cheap):
    return [value if value in cheap else pytest.param(value, marks=pytest.mark.slow) for value in values]


def _state_cases():
    for state, change in itertools.product(STATES, CHANGES):
        marks = (
            []
            if change == "added"
            else pytest.mark.slow
            if state in ("attribute", "tensor")
            else pytest.mark.exhaustive
        )
        yield pytest.param(state, change, marks=marks)


@pytest.mark.parametrize(("state", "change"), list(_state_cases()))
def test_state_that_a_rare_read_changes(state, change):
    own, settings = CHANGES[change]
    ledger = against_original(loaders(STATES[state], own), settings)
    assert "loading changes" in reason(ledger) and ledger.applied.workers == own
    assert not ledger.applied.persistent_workers and len(ledger.switched_off) <= 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_plain_dataset_keeps_the_setting_and_the_order(change):
    own, settings = CHANGES[change]
    assert not against_original(loaders(Rows, own), settings).no_effect


def test_state_in_the_collate_function():
    def make():
        seen = []
        return DataLoader(Rows(), 4, collate_fn=lambda rows: seen.append(0) or default_collate(rows) + len(seen))

    assert "loading changes seen" in reason(against_original(make, {"workers": 1}))


class InPlace(Rows):
    def __getitem__(self, i):
        self.rows[i] += 1
        return self.rows[i, 0]


@pytest.mark.parametrize("change", ["added", "removed"])
def test_reads_that_write_to_a_large_array(change):
    own, settings = CHANGES[change]
    ledger = against_original(loaders(lambda: InPlace(rows=np.zeros((24, 10**5))), own), settings)
    assert "dataset.rows" in reason(ledger)


def noise(self):
    return random.random() + np.random.rand() + torch.rand(()).item()


def reseeds(self):
    return torch.manual_seed(3) and torch.rand(()).item()


@pytest.mark.parametrize("rare", [noise, reseeds])
@pytest.mark.parametrize("persistent", [False, True])
def test_without_its_workers_a_loader_draws_their_numbers_and_leaves_the_steps_alone(rare, persistent):
    make = loaders(lambda: Rows(rare), 2, persistent_workers=persistent)
    assert not against_original(make, {"workers": 0}).no_effect


IDENTITIES = {
    "seed": lambda self: torch.initial_seed() % 1000,
    "info": lambda self: ((info := get_worker_info()) and info.seed % 1000 + info.num_workers) or 0,
    "own generator": lambda self: self.generator.random(),
}


@pytest.mark.parametrize("change", _costly(["kept", "removed", "more"], ["kept", "removed"]))
@pytest.mark.parametrize("identity", IDENTITIES)
def test_the_workers_seed_and_generators(identity, change):
    own, settings = CHANGES[change]
    ledger = against_original(loaders(lambda: Rows(IDENTITIES[identity], generator=random.Random(0)), own), settings)
    assert bool(reason(ledger)) == (change != "kept")


def test_added_workers_step_aside_for_a_question_about_them():
    ledger = against_original(loaders(lambda: Rows(IDENTITIES["info"])), {"workers": 2})
    assert "get_worker_info()" in ledger.switched_off["workers"]


@pytest.mark.parametrize("change", _costly(CHANGES, ["added", "kept"]))
def test_a_worker_init_fn_that_changes_the_dataset(change):
    def init(worker_id):
        get_worker_info().dataset.offset += 10 + worker_id

    own, settings = CHANGES[change]
    assert reason(against_original(loaders(Rows, own, worker_init_fn=init), settings))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("persistent", _costly([False, True], [False]))
def test_a_step_that_changes_the_dataset(change, persistent):
    def after_step(loader, step):
        if step in (3, 8):
            loader.dataset.offset += 100

    own, settings = CHANGES[change]
    make = loaders(Rows, own, persistent_workers=persistent and own > 0)
    ledger = against_original(make, settings, after_step=after_step, epochs=3)
    assert ("dataset.offset changes during an epoch" in reason(ledger)) == (not own or change == "removed")


class Growing:
    """A batch sampler that prepares the dataset, for each epoch or for each batch."""

    def __init__(self, dataset, each_batch):
        self.dataset, self.each_batch = dataset, each_batch

    def __iter__(self):
        for start in range(0, 24, 4):
            self.dataset.offset += self.each_batch or not start
            yield list(range(start, start + 4))


@pytest.mark.parametrize("each_batch", [False, True])
def test_a_sampler_that_changes_the_dataset(each_batch):
    def make():
        return DataLoader(rows := Rows(), batch_sampler=Growing(rows, each_batch))

    assert bool(reason(against_original(make, {"workers": 2}))) == each_batch


class Hardest:
    """A batch sampler that follows what the last step told it."""

    start = 0

    def __iter__(self):
        return ([self.start, self.start + 1] for _ in range(6))


def test_a_step_that_changes_the_sampler():
    def after_step(loader, step):
        loader.batch_sampler.start = step

    ledger = against_original(
        lambda: DataLoader(Rows(), batch_sampler=Hardest()), {"workers": 2}, after_step=after_step
    )
    assert "sampler.start changes" in reason(ledger)


def test_only_what_the_dataset_reads_of_a_trainer_counts():
    class Data(lightning.LightningDataModule):
        def by_epoch(self, rows):
            return default_collate(rows) + self.trainer.current_epoch

        def by_step(self, rows):
            return default_collate(rows) + self.trainer.fit_loop.epoch_loop.batch_progress.total.ready

    def run(collate):
        def make():
            data = Data()
            data.trainer = lightning.Trainer(logger=False, enable_checkpointing=False)
            return DataLoader(Rows(), 4, collate_fn=getattr(data, collate))

        def after_step(loader, _):
            loader.collate_fn.__self__.trainer.fit_loop.epoch_loop.batch_progress.increment_ready()

        return reason(against_original(make, {"workers": 1}, after_step=after_step))

    assert not run("by_epoch") and "changes during an epoch" in run("by_step")


def archive(opener):
    opener("archive", "w").close()
    return opener("archive")


HANDLES = {
    "file": lambda: open(__file__),
    "buffer": io.BytesIO,
    "zip": lambda: archive(zipfile.ZipFile),
    "tar": lambda: archive(tarfile.open),
    "sqlite": lambda: sqlite3.connect("rows.db"),
    "hdf5": lambda: pytest.importorskip("h5py").File("rows.h5", "w"),
    "lmdb": lambda: pytest.importorskip("lmdb").open("rows"),
    "polars": lambda: pytest.importorskip("polars").DataFrame({"a": [1]}),
    "threads": ThreadPoolExecutor,
    "many": lambda: [(i, threading.Lock()) for i in range(500)],
    "iterator": itertools.count,
}


@pytest.mark.parametrize("kind", HANDLES)
def test_no_worker_is_forked_with_a_handle(kind):
    with prepared(DataLoader(Rows(held={"it": HANDLES[kind]()})), workers=2) as (loader, ledger):
        assert loader.num_workers == ledger.applied.workers == 0 and "dataset.held['it']" in reason(ledger)


def test_a_file_that_is_held_out_of_sight():
    Path("lines").write_bytes(bytes(range(100)))

    def make():
        return Rows(lambda self: os.read(self.descriptor, 1)[0], descriptor=os.open("lines", os.O_RDONLY))

    assert "opened before the workers" in reason(against_original(loaders(make), {"workers": 2}))


def connects(self):
    self.connection = self.connection or sqlite3.connect("rows.db")
    return self.connection.execute("select 7").fetchone()[0]


@pytest.mark.parametrize("change", ["added", "kept", "removed"])
def test_each_worker_may_open_its_own_connection(change):
    own, settings = CHANGES[change]
    ledger = against_original(loaders(lambda: Rows(connects, connection=None), own), settings)
    assert bool(reason(ledger)) == (change == "removed")


def test_kept_workers_follow_the_environment_and_a_replaced_file(monkeypatch):
    def after_step(loader, step):
        if step == 6:
            with sqlite3.connect("new.db") as connection:
                connection.execute("pragma user_version = 5")
            os.replace("new.db", "rows.db")
        monkeypatch.setenv("LEVEL", "100" if 12 <= step < 18 else "0")

    def read(self):
        self.connection = self.connection or sqlite3.connect("file:rows.db?immutable=1", uri=True)
        return self.connection.execute("pragma user_version").fetchone()[0] + int(os.environ["LEVEL"])

    def make():
        Path("rows.db").write_bytes(b"")
        return DataLoader(Rows(read, connection=None), 4, num_workers=1)

    monkeypatch.setenv("LEVEL", "0")
    assert not against_original(make, {"persistent_workers": True}, after_step=after_step, epochs=3).no_effect


def in_worker(action):
    main = os.getpid()
    return lambda self: (os.getpid() != main and action()) or 0


FAULTS = {
    "died": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(600),
    "raised OSError": lambda: open("missing"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_an_added_worker_does_not_end_the_run(fault, monkeypatch):
    monkeypatch.setattr(worker_pool, "POLL_SECONDS", 0.2)
    monkeypatch.setattr(worker_pool, "IDLE_POLLS", 5 if fault == "hang" else 500)
    ledger = against_original(loaders(lambda: Rows(in_worker(FAULTS[fault]))), {"workers": 2})
    assert fault.replace("OSError", "FileNotFoundError") in reason(ledger) and len(ledger.notes) == 1


def test_sending_the_datasets_own_tensors_is_no_change_to_them():
    def make():
        return DataLoader([torch.full((50,), i) for i in range(8)], 2, collate_fn=list)

    assert not against_original(make, {"workers": 1}).no_effect


def test_a_batch_that_cannot_be_sent():
    with prepared(DataLoader(Rows(), 4, collate_fn=lambda rows: lambda: rows), workers=1) as (loader, ledger):
        assert [row for batch in loader for row in batch()] == list(range(24)) and "pickle" in reason(ledger)


def test_the_scripts_own_error_is_raised_as_it_is():
    with prepared(DataLoader(Rows(lambda self: 1 / 0), 4), workers=1) as (loader, ledger):
        with pytest.raises(ZeroDivisionError, match=r"^division by zero$"):
            list(loader)
        assert not ledger.notes


def test_a_step_that_writes_to_its_batch_does_not_reach_the_dataset():
    rows = torch.zeros(3, 4)
    with prepared(DataLoader(rows, None, num_workers=1), workers=0) as (loader, ledger):
        assert [batch.add_(1).sum() for _ in range(2) for batch in loader] == [4] * 6 and not ledger.no_effect


def test_the_ledger_can_end_the_workers_between_any_two_batches():
    expected = train_on(loaders(Rows)())
    with prepared(loaders(Rows)(), workers=2) as (loader, ledger):
        assert train_on(loader, after_step=lambda _, step: step == 2 and ledger.switch_off("workers", "so")) == expected
        assert loader.num_workers == ledger.applied.workers == 0


def test_validation_steps_aside_alone():
    with prepared(DataLoader(Rows(in_attribute), 4), "validate", workers=1) as (loader, ledger):
        list(loader)
        assert not ledger.switched_off and "the data to validate on" in ledger.notes[0]


class Passes(IterableDataset):
    count = 0

    def __iter__(self):
        self.count += 1
        return iter(range(self.count, self.count + 4))


def test_a_stream_keeps_its_workers():
    make = functools.partial(loaders, Passes, shuffle=False)
    for own, settings in ((0, {"workers": 1}), (1, {"workers": 0}), (0, {"workers": 2, "skips_failures": True})):
        assert "IterableDataset" in reason(against_original(make(own), settings))
    with pytest.raises(Unsupported, match="IterableDataset"):
        against_original(make(0), {"workers": 2})


@pytest.mark.slow
def test_albumentations_and_pandas_keep_added_workers():
    albumentations, pandas = map(pytest.importorskip, ("albumentations", "pandas"))
    steps = [albumentations.RandomCrop(4, 4), albumentations.ColorJitter()]
    augment = albumentations.Compose(steps, albumentations.BboxParams("coco", ["labels"]))

    def read(self):
        augment(image=np.zeros((8, 8, 3), np.uint8), bboxes=[[0, 0, 8, 8]], labels=["cat"])
        return self.table.iloc[2]["size"] + len(self.table["name"][1])

    table = pandas.DataFrame({"size": range(200), "name": ["cat"] * 200})
    assert not against_original(loaders(lambda: Rows(read, table=table)), {"workers": 1}).no_effect


class OnOneRank(Rows):
    def __len__(self):
        return 1200

    def __getitem__(self, i):
        if i == 41:  # the second rank's
            self.offset += 1
        return torch.full((6,), i / 1000), i % 4


def on_one_rank():
    return projects.mlp()[0], DataLoader(OnOneRank(), 2)


@pytest.mark.exhaustive
def test_ranks_stay_in_step_when_one_gives_up_its_workers(work):
    result = work(trial(f"{__file__}:on_one_rank", {"devices": 2, "workers": 1}, max_epochs=1))
    assert result.status == "ok" and "dataset.offset" in result.no_effect["workers"], result.traceback


@pytest.mark.gpu
def test_added_pinning_keeps_a_batchs_types_and_passes_what_cannot_be_pinned():
    loader = DataLoader(range(2), collate_fn=lambda rows: (torch.ones(2), torch.ones(2).to_sparse()))
    context = LoaderContext(device=torch.device("cuda", 0))
    with contextlib.ExitStack() as undo:
        batch = next(iter(prepare_dataloader(loader, Settings(pin_memory=True), context, undo).loader))
    assert type(batch) is tuple and all(part.is_cuda for part in batch)
