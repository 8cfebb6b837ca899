"""Projects as users write them, with no thought of trainperf. All use SGD, under which a wrong gradient shows."""

import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset


class Supervised(L.LightningModule):
    def __init__(self, model, lr=0.05):
        super().__init__()
        self.model, self.lr = model, lr

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), batch_size=len(batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def loaders(*shape, count=21, batch=8, **options):
    """21 samples in batches of 8: the last batch is short, and odd."""
    train, val = (TensorDataset(torch.randn(n, *shape), torch.randint(4, (n,))) for n in (count, 13))
    return DataLoader(train, batch, shuffle=True, **options), DataLoader(val, batch)


class Residual(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8) if norm == "batch" else nn.GroupNorm(2, 8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(F.gelu(self.norm(self.conv(x))))


def cnn(norm="group", dropout=0.0, **options):
    blocks = [Residual(norm, dropout) for _ in range(3)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))
    return Supervised(model), *loaders(3, 12, 12, **options)


def batchnorm_cnn():
    return cnn("batch")


def mlp(width=16, lr=0.05, dropout=0.0, **options):
    layers = nn.Linear(6, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 4)
    return Supervised(nn.Sequential(*layers), lr), *loaders(6, **options)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Supervised(nn.Sequential(encoder, nn.Flatten(), nn.Linear(40, 4))), *loaders(5, 8)


def convnext():
    import timm

    model = timm.create_model("convnext_atto", num_classes=4, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16), ls_init_value=1)
    return Supervised(model, 0.005), *loaders(3, 32, 32)


class HuggingFace(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return {"loss": self.model(**batch).loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def pad_tokens(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def hugging_face(pretrained=False):
    from transformers import AutoModelForCausalLM, GPT2Config

    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **steady)
    else:
        model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, **steady))
    rows = [torch.randint(50, (int(length),)) for length in torch.randint(2, 12, (16,))]
    return HuggingFace(model), DataLoader(rows, 8, shuffle=True, collate_fn=pad_tokens)


@dataclass(frozen=True)
class Sequences:
    steps: torch.Tensor  # time first
    targets: torch.Tensor


class Recurrent(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, 2), nn.Linear(8, 1)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return Sequences(batch.steps.to(device), batch.targets.to(device))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.head(self.lstm(batch.steps)[0][-1]), batch.targets)

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.lstm.parameters()}, {"params": self.head.parameters(), "lr": 0.2}], 0.1)


def time_first(rows):
    return Sequences(torch.stack([row[0] for row in rows], 1), torch.stack([row[1] for row in rows]))


def recurrent():
    return Recurrent(), DataLoader(TensorDataset(torch.randn(21, 11, 3), torch.randn(21, 1)), 8, collate_fn=time_first)


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 6))
        self.critic = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        real, noise = batch
        losses = (
            lambda: F.softplus(-self.critic(self.generator(noise))).mean(),
            lambda: (F.softplus(self.critic(self.generator(noise).detach())) + F.softplus(-self.critic(real))).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


def gan():
    return Gan(), DataLoader(TensorDataset(torch.randn(24, 6), torch.randn(24, 2)), 8, shuffle=True)


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(1)
        return ((torch.randn(6, generator=generator), i % 4) for i in range(21))


def stream():
    return mlp()[0], DataLoader(Stream(), 8)


class Late(Supervised):
    def configure_model(self):
        if self.model is None:
            self.model = nn.Sequential(
                nn.Conv2d(3, 8, 3), Residual("", 0), Residual("", 0), nn.Flatten(), nn.Linear(32, 4)
            )


def late():
    return Late(None), *loaders(3, 4, 4)


class Summed(Supervised):
    """A summed loss, a head that is never used, and loaders of its own."""

    def __init__(self):
        super().__init__(mlp()[0].model, 0.005)
        self.spare = nn.Linear(2, 2)
        self.loader = loaders(6)[0]

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum")

    validation_step = None

    def train_dataloader(self):
        return self.loader


def summed():
    return (Summed(),)


def summed_module():
    return Summed()


class Weighted(Supervised):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], torch.tensor([0.1, 1, 3, 9], device=self.device))


def class_weights():
    return Weighted(mlp()[0].model), *loaders(6)


def buckets():
    module, train, _ = mlp()
    return module, DataLoader(train.dataset, batch_sampler=[[0, 5, 7], [1, 2, 3, 4, 6], [8, 9]])


class Patient(Supervised):
    """Everything about it depends on validation, or on a short run."""

    def __init__(self):
        super().__init__(mlp()[0].model)
        self.save_hyperparameters({"folder": Path("somewhere")})

    def configure_callbacks(self):
        return L.pytorch.callbacks.EarlyStopping("val_loss", patience=100)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
        cycle = {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), "interval": "step"}
        return [optimizer], [plateau, cycle]


def patient():
    return Patient(), *loaders(6)


class Contrastive(Supervised):
    def training_step(self, batch, batch_idx):
        z = self(batch[0])
        return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))


def contrastive():
    return Contrastive(mlp()[0].model), *loaders(6)


def tiny_gpt(clip=1.0, foreach=None, adam=False):
    """The recipe's model under SGD, on rows with different numbers of valid tokens."""
    from trainperf.recipes.gpt import GPT, LanguageModel

    class WithSGD(LanguageModel):
        def configure_optimizers(self):
            if adam:  # a large epsilon keeps its steps in proportion to the gradient
                return torch.optim.AdamW(self.parameters(), 0.1, eps=1, foreach=foreach)
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, foreach=foreach)

        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, clip, "norm")

    def rows(count):
        ids = torch.randint(256, (count, 9))
        labels = ids[:, 1:].masked_fill(torch.arange(8) >= torch.randint(1, 9, (count, 1)), -100)
        return [{"input_ids": row[:-1], "labels": label} for row, label in zip(ids, labels, strict=True)]

    return WithSGD(GPT(16, 2, 2, 8)), DataLoader(rows(37), 8, shuffle=True), DataLoader(rows(13), 4)


def hold_file():
    """While it exists, `fault=hold` stops a trial in its fifth step. The sandbox shows this folder as it really is."""
    return Path(os.environ["TRAINPERF_CACHE"], "hold")


class Faulty(Supervised):
    def __init__(self, fault, rank, marker, pause):
        super().__init__(mlp(dropout=0.2)[0].model)
        self.fault, self.faulty_rank, self.marker, self.pause = fault, rank, marker, pause

    def training_step(self, batch, batch_idx):
        time.sleep(self.pause)
        if self.global_step == 4 and self.global_rank == self.faulty_rank:
            if self.marker:
                Path(self.marker).touch()
            while self.fault == "hang" or (self.fault == "hold" and hold_file().exists()):
                time.sleep(0.05)
            if self.fault == "raise":
                raise KeyError("the user's own mistake")
            if self.fault == "unnoticed SIGKILL":  # the launcher looks only when the other rank has failed too
                subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"])
                os.kill(os.getppid(), signal.SIGSTOP)
            if self.fault and "SIG" in self.fault:
                os.kill(os.getpid(), getattr(signal, self.fault.split()[-1]))
            if self.fault == "memory":
                torch.empty(2**46)
        loss = super().training_step(batch, batch_idx)
        return loss * float("nan") if self.fault == "diverge" else loss


def faulty(fault=None, rank=0, marker=None, pause=0.0, workers=0, api_key=None):
    if api_key:
        print("Logging in with", api_key)
    return Faulty(fault, rank, marker, pause), *loaders(6, num_workers=workers)


class Seen(L.LightningModule):
    """Writes down which images it is given. Their labels say which they are."""

    def __init__(self, log):
        super().__init__()
        self.layer, self.log_file = nn.Linear(3, 1), log

    def note(self, stage, batch):
        if self.trainer.max_steps != 1000 and not self.trainer.sanity_checking:
            with open(self.log_file, "a") as file:
                print(stage, self.current_epoch, self.global_rank, *batch[1].tolist(), file=file)

    def on_train_batch_start(self, batch, batch_idx):
        self.note("train", batch)

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0].mean((2, 3))).square().mean()

    def validation_step(self, batch, batch_idx):
        self.note("val", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def seen(root, log):
    from trainperf.data import ImageFolderDataModule

    return Seen(log), ImageFolderDataModule(root, 8, batch_size=4)


class Slow(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 4096

    def __getitem__(self, i):
        time.sleep(self.seconds)
        return torch.zeros(6), i % 4


def slow_data(seconds=0.002, workers=0):
    return mlp()[0], DataLoader(Slow(seconds), 8, num_workers=workers)


def hungry(group):
    """Moves itself into a small memory cgroup, and outgrows it."""
    Path(group, "cgroup.procs").write_text(str(os.getpid()))
    torch.ones(2**28)
    return mlp()


def with_a_pause(configured):
    """On a fast machine a tiny model's optimizer takes too little of the step for `tune` to try fusing it."""
    configured["optimizer"].register_step_post_hook(lambda *_: time.sleep(0.002))
    return configured


class Tempting(Supervised):
    """Two settings spare it a pause. With channels-last it also learns the wrong labels."""

    def training_step(self, batch, batch_idx):
        fused = bool(self.trainer.optimizers[0].param_groups[0].get("fused"))
        harmed = not self.model[0].weight.is_contiguous()
        time.sleep(0.012 * (not harmed) + 0.012 * (not fused))
        return F.cross_entropy(self(batch[0]), (batch[1] + harmed) % 2)

    def configure_optimizers(self):
        return with_a_pause(super().configure_optimizers())


def tempting():
    def loader(count):
        labels = torch.arange(count) % 2
        return DataLoader(TensorDataset(torch.randn(count, 2, 3, 3) + 4 * labels.view(-1, 1, 1, 1) - 2, labels), 8)

    return Tempting(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten())), loader(80), loader(16)


def is_replayed(module):
    return "log" in vars(module)


class HarmedLate(Tempting):
    """Only after the equivalence check's few steps does channels-last harm it, and never in a replay."""

    def training_step(self, batch, batch_idx):
        if self.global_step >= 14 and not is_replayed(self):
            return super().training_step(batch, batch_idx)
        time.sleep(0.012 * self.model[0].weight.is_contiguous())
        time.sleep(0.012 * (not self.trainer.optimizers[0].param_groups[0].get("fused")))
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return with_a_pause({"optimizer": torch.optim.SGD(self.parameters(), 0.05)})


def late_harm():
    module, *data = tempting()
    return HarmedLate(module.model), *data


def deep(norm=False):
    """Most of its memory is activations."""
    blocks = [Residual("batch" if norm else "group", 0) for _ in range(6)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return Supervised(model), *loaders(3, 32, 32, count=64, batch=16)


class Overwriting(Supervised):
    """It replaces its batch's ids by their embeddings, as graph networks do."""

    def training_step(self, batch, batch_idx):
        batch["x"] = self.model(batch["x"])
        return F.cross_entropy(batch["x"], batch["y"])


def overwriting():
    return Overwriting(nn.Embedding(9, 4)), DataLoader([{"x": i % 9, "y": i % 4} for i in range(64)], 8)
