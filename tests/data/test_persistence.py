"""`persistent_workers` and `pin_memory` on users' loaders."""

import os

import pytest
from torch.utils.data import DataLoader, Dataset
from user_datasets import Looking, assert_alike, look


class Scaled(Dataset):
    scale = 1

    def __len__(self):
        return 12

    def __getitem__(self, i):
        return i * self.scale, os.getpid()


def hook(module, data):
    if module.current_epoch == 2:
        data.scale = 5
    if module.current_epoch == 4:
        module.seen.append(next(iter(module.trainer.train_dataloader)))


@pytest.mark.parametrize("own_workers", [0, 1])
def test_workers_stay_until_the_dataset_changes_and_the_order_is_kept(own_workers):
    def run(settings):
        def loader():
            return DataLoader(Scaled(), 4, shuffle=True, num_workers=own_workers)

        return look(loader, settings, Looking(hook), max_epochs=5, limit_train_batches=2)[0]

    expected, seen = run(None), run({"persistent_workers": True, "workers": 1})
    assert_alike([values for values, _ in expected], [values for values, _ in seen])
    processes = [int(process[0]) for _, process in seen]
    assert processes[0] == processes[2] and len(set(processes[:8])) == 2


def test_the_projects_own_can_be_switched_off():
    def loader():
        return DataLoader(Scaled(), 12, num_workers=1, persistent_workers=True)

    seen, trainer = look(loader, {"persistent_workers": False})
    assert seen[0][1][0] != seen[1][1][0] and trainer.trainperf.ledger.applied.persistent_workers is False
    seen, trainer = look(loader, {"prefetch": 3})
    assert seen[0][1][0] == seen[1][1][0] and trainer.trainperf.ledger.applied.persistent_workers is True


def test_without_workers_or_a_gpu_they_say_so():
    trainer = look(lambda: DataLoader(Scaled(), 12), {"persistent_workers": True, "pin_memory": True})[1]
    assert set(trainer.trainperf.no_effect) == {"persistent_workers", "pin_memory"}
