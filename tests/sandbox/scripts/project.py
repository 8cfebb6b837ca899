"""A project that writes over its earlier results in every way, from its first line on, and checks what it reads back."""

import os
import shutil
import sys
import urllib.request
from pathlib import Path

import h5py
import lightning
import lmdb
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset


def download(name):
    if not Path("data", name).exists():
        os.makedirs("data", exist_ok=True)
        urllib.request.urlretrieve(f"{os.environ['SERVER']}/{name}", f"data/{name}")


class Samples(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        Path(f"results/seen-{index}.txt").write_text("by a worker")
        return torch.full((2,), index / 16)


class Data(lightning.LightningDataModule):
    def prepare_data(self):
        download("in-prepare-data")

    def train_dataloader(self):
        if self.trainer.is_global_zero:
            download("in-train-dataloader")
        assert Path("data/in-prepare-data").read_text() == "content"
        return DataLoader(Samples(), 4, num_workers=1, multiprocessing_context="fork")


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_fit_start(self):
        print("found:", Path("results/metrics.json").read_text(), flush=True)

    def on_train_epoch_end(self):
        epoch = self.current_epoch
        if self.trainer.is_global_zero:
            self.save(epoch)
        self.trainer.strategy.barrier()
        assert Path("results/metrics.json").read_text() == f"epoch {epoch}"
        assert Path("results/seen-0.txt").read_text() == "by a worker"
        assert torch.load("results/best.pt") == epoch
        assert safetensors.torch.load_file("results/model.safetensors")["epoch"] == epoch
        assert torch.equal(torch.jit.load("results/scripted.pt").weight, self.layer.weight)
        with h5py.File("results/predictions.h5") as file:
            assert file["epoch"][()] == epoch
        with lmdb.open("results/features", readonly=True) as database, database.begin() as transaction:
            assert transaction.get(b"epoch") == bytes([epoch % 256])
        self.trainer.strategy.barrier()
        print("read back", flush=True)

    def save(self, epoch):
        Path("results/metrics.json").write_text(f"epoch {epoch}")
        torch.save(epoch, "results/best.pt")
        safetensors.torch.save_file({"epoch": torch.tensor(epoch)}, "results/model.safetensors")
        torch.jit.script(self.layer).save("results/scripted.pt")
        with h5py.File("results/predictions.h5", "w") as file:
            file["epoch"] = epoch
        with lmdb.open("results/features") as database, database.begin(write=True) as transaction:
            transaction.put(b"epoch", bytes([epoch % 256]))


def build():
    download("in-build")
    return Net(), Data()


if __name__ == "__main__":
    shutil.rmtree("checkpoints")
    os.mkdir("checkpoints")
    if "--needs-new-folder" in sys.argv:
        os.mkdir("run")
        Path("run/arguments.txt").write_text(str(sys.argv))
    download("before-fit")
    saver = ModelCheckpoint("checkpoints", save_last=True)
    lightning.Trainer(accelerator="cpu", max_epochs=int(sys.argv[1]), callbacks=[saver]).fit(Net(), Data())
