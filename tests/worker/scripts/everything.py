"""A project that does all that a trial must keep, and all that it must keep from happening. Run as a script."""

import argparse
import atexit
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path

TORCH_WAS_LOADED = "torch" in sys.modules

import numpy as np  # noqa: E402
import pytorch_lightning as pl  # noqa: E402
import torch  # noqa: E402
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402
from pytorch_lightning.loggers import Logger, TensorBoardLogger  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402


def record(event, **facts):
    with open(os.environ.get("RECORD", "record.jsonl"), "a") as file:
        file.write(json.dumps({"event": event, **facts}) + "\n")


class Data(pl.LightningDataModule):
    def prepare_data(self):
        record("prepare_data")

    def setup(self, stage):
        record("setup")
        assert not hasattr(self, "batch_size") or stage != "fit"
        inputs = torch.randn(48, 6) + np.random.rand()
        self.samples = TensorDataset(inputs, inputs[:, :2].sum(1, keepdim=True))
        if stage == "fit":
            self.batch_size = 8 // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(self.samples, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.samples, 16)


class Net(pl.LightningModule):
    def __init__(self, noise):
        super().__init__()
        self.body, self.head, self.noise = torch.nn.Linear(6, 8), torch.nn.Linear(8, 1), noise
        self.lr = 0.1

    def loss(self, batch):
        return (self.head(self.body(batch[0]).tanh()) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + self.noise * random.random())

    def validation_step(self, batch, batch_idx):
        self.log("val_SMAPE", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


class Notebook(Logger):
    def __init__(self, folder):
        Path(folder).mkdir(exist_ok=True)
        self.file = open(Path(folder, "notebook.jsonl"), "a", buffering=1)

    name, version = "notebook", 0

    def log_metrics(self, metrics, step=None):
        self.file.write(json.dumps(metrics) + "\n")

    def log_hyperparams(self, params): ...


class Habits(pl.Callback):
    """Freezes a layer, reads a file that was opened early, draws pictures, and keeps checkpoints by hand."""

    def __init__(self, pictures):
        self.pictures, self.source = pictures, open(__file__, "rb", buffering=0)
        self.source.read(3)

    def setup(self, trainer, module, stage):
        module.body.bias.requires_grad = False

    def on_train_start(self, trainer, module):
        facts = {"read": self.source.read(9).decode(), "threads": torch.get_num_threads(), "rank": trainer.global_rank}
        product = float((torch.ones(300, 300) @ torch.ones(300, 300)).exp().isinf().sum())
        record(
            "train",
            **facts,
            pid=os.getpid(),
            max_epochs=trainer.max_epochs,
            epoch=trainer.current_epoch,
            product=product,
        )

    def on_train_epoch_end(self, trainer, module):
        score = float(trainer.callback_metrics["val_SMAPE"])
        trainer.save_checkpoint("kept/by-hand.ckpt")
        if not trainer.is_global_zero:
            return
        assert isinstance(module.logger, TensorBoardLogger) and self.pictures == f"{module.logger.log_dir}/pictures"
        Path(self.pictures, f"{trainer.current_epoch}.txt").write_text(str(score))
        module.logger.experiment.add_scalar("score", score)
        torch.save({"score": score}, "kept/next.tmp")
        os.replace("kept/next.tmp", "kept/latest")
        assert torch.load("kept/latest") == {"score": score}
        torch.save(module.state_dict(), f"kept/epoch-{trainer.current_epoch:06}.pt")
        while len(older := sorted(Path("kept").glob("epoch-*.pt"))) > 1:
            older[0].unlink()
        shutil.copyfile(older[0], "kept/best.pt")
        Path("saved").mkdir(exist_ok=True)
        Path("saved", "about.json").write_text(json.dumps({"score": score}))


def main(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--noise", type=float, default=0.0)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--thread", action="store_true")
    parser.add_argument("--tuner", action="store_true")
    parser.add_argument("--status", type=int, default=0)
    args = parser.parse_args(argv)
    record("start", torch_was_loaded=TORCH_WAS_LOADED, pid=os.getpid(), argv=sys.argv[1:])
    print("about to train")
    if args.seed is not None:
        pl.seed_everything(args.seed)
    if __name__ == "__main__":
        atexit.register(record, "atexit")
        torch.set_num_threads(3)
    torch.ones(500, 500).exp().sum()  # starts OpenMP's threads
    if args.thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    board = TensorBoardLogger("logs", name="net")
    Path(pictures := f"{board.log_dir}/pictures").mkdir(parents=True, exist_ok=True)
    best = ModelCheckpoint("saved", monitor="val_SMAPE", save_top_k=1, save_last=True)
    trainer = pl.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        max_epochs=args.epochs,
        gradient_clip_val=0.05,
        accumulate_grad_batches=2,
        logger=[board, Notebook("notes")],
        log_every_n_steps=2,
        callbacks=[best, EarlyStopping("val_SMAPE", patience=50), Habits(pictures)],
        profiler="simple",
    )
    module, data = Net(args.noise), Data()
    if args.tuner:
        trainer.validate(module, Data(), verbose=False)
        side = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
        pl.tuner.Tuner(side).lr_find(module, datamodule=Data(), num_training=3, update_attr=False)
    try:
        trainer.fit(module, data, ckpt_path="last")
        torch.save(module.state_dict(), "final.pt")
    finally:
        record("after_fit")
    return args.status


if __name__ == "__main__":
    sys.exit(main())
