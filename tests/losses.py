"""Losses as people write them. Each takes the module, its outputs for a batch, and targets of which some are -100."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def known(y):
    return y.clamp(min=0)


def added_in_place(module, out, y):
    loss = F.cross_entropy(out, y)
    loss += 0.01 * out.square().sum()
    return loss


def skipping(module, out, y):
    return F.cross_entropy(out, y) if (y >= 0).any() else 0 * out.sum()


def rare_term(module, out, y):
    """The first batch's first pieces lack it."""
    loss, rare = F.cross_entropy(out, known(y)), y < 0
    return loss + out[rare].square().mean() if rare.any() else loss


def constant_without_targets(module, out, y):
    return F.cross_entropy(out, y) if (y >= 0).any() else torch.zeros((), requires_grad=True)


def term_from_a_step(module, out, y):
    return F.cross_entropy(out, y) + (0.02 * out.square().sum() if module.global_step >= 2 else 0)


DECOMPOSABLE = {
    "rare_term": rare_term,
    "constant_without_targets": constant_without_targets,
    "term_from_a_step": term_from_a_step,
    "mean": lambda m, out, y: F.cross_entropy(out, known(y)),
    "ignored": lambda m, out, y: F.cross_entropy(out, y),
    "smoothed": lambda m, out, y: F.cross_entropy(out, y, label_smoothing=0.1),
    "class_weights": lambda m, out, y: F.cross_entropy(out, y, torch.tensor([0.2, 1, 3, 7])),
    "sum": lambda m, out, y: 0.1 * F.cross_entropy(out, y, reduction="sum"),
    "two_sums": lambda m, out, y: 0.1 * (each(out, y).sum() + 0.3 * out.square().sum()),
    "sum_over_length": lambda m, out, y: each(out, y).sum() / len(y),
    "length_inside_sum": lambda m, out, y: (each(out, y) / len(y)).sum(),
    "mean_then_sum": lambda m, out, y: out.square().mean(0).sum(),
    "sum_then_mean": lambda m, out, y: 0.1 * out.square().sum(0).mean(),
    "masked": lambda m, out, y: each(out, y).sum() / (y >= 0).sum(),
    "masked_clamped": lambda m, out, y: (out[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    "masked_in_python": lambda m, out, y: each(out, y).sum() / max(1, int((y >= 0).sum())),
    "mask_inside_sum": lambda m, out, y: (out[:, 0].square() * ((y >= 0) / (y >= 0).sum())).sum(),
    "selected": lambda m, out, y: out[y >= 0].square().mean(),
    "two_means": lambda m, out, y: F.mse_loss(out[:, 0], known(y).float()) + 0.5 * out.abs().mean(),
    "two_counts": lambda m, out, y: F.cross_entropy(out, y) + 0.5 * out.square().mean(),
    "sum_and_mean": lambda m, out, y: 0.05 * out.square().sum() + F.cross_entropy(out, known(y)) + 2,
    "regularised_sum": lambda m, out, y: (
        0.1 * each(out, y).sum() + 0.05 * sum(p.square().sum() for p in m.parameters())
    ),
    "stacked": lambda m, out, y: torch.stack([F.cross_entropy(out, y), 0.1 * out.square().sum()]).mean(),
    "learned_weight": lambda m, out, y: 0.1 * each(out, y).sum() * torch.exp(-m.scale) + m.scale,
    "added_in_place": added_in_place,
    "skipping": skipping,
    "ramped_sum": lambda m, out, y: F.cross_entropy(out, y) + m.global_step / 100 * (out.square().sum() / 10),
    "in_turn": lambda m, out, y: out.square().sum() / 50 if m.global_step % 2 else F.cross_entropy(out, y),
    "ranks_classes": lambda m, out, y: out.topk(2).values.mean(),
    "ranks_for_a_metric": lambda m, out, y: F.cross_entropy(out, y) + 0 * out[:, 0].detach().sort().values[0],
    "second_term_later": lambda m, out, y: (
        F.cross_entropy(out, y) + (0.02 * out.square().sum() if m.current_epoch else 0)
    ),
}
COUPLED = {
    "contrastive": lambda m, out, y: F.cross_entropy(out @ out.T, torch.arange(len(y))),
    "small_pairing_term": lambda m, out, y: F.cross_entropy(out, known(y)) + 1e-4 * torch.cdist(out, out).mean(),
    "root": lambda m, out, y: F.mse_loss(out[:, 0], known(y).float()).sqrt(),
    "dice": lambda m, out, y: 1 - (out[:, 0].sigmoid() * known(y)).sum() / (out[:, 0].sigmoid().sum() + known(y).sum()),
    "centred_targets": lambda m, out, y: F.mse_loss(out[:, 0], known(y) - known(y).float().mean()),
    "hardest": lambda m, out, y: F.cross_entropy(out, known(y), reduction="none").max(),
    "top_four": lambda m, out, y: each(out, known(y)).topk(min(4, len(y))).values.mean(),
    "ramped_pairing": lambda m, out, y: F.cross_entropy(out, y) + m.global_step / 10 * (out @ out.T).mean(),
    "pairing_in_turn": lambda m, out, y: (out @ out.T).mean() / 9 if m.global_step == 1 else out.square().mean(),
}
RANDOM = {
    "noisy": lambda m, out, y: F.mse_loss(out + torch.randn_like(out), torch.rand(out.shape), reduction="sum"),
    "dropped": lambda m, out, y: F.cross_entropy(F.dropout(out, 0.5) * torch.randint(1, 9, (len(y), 1)), known(y)),
}
LOSSES = DECOMPOSABLE | COUPLED | RANDOM


class Scored(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.returned = name, []
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
        self.scale = nn.Parameter(torch.tensor(0.1) if name == "learned_weight" else torch.zeros(1))

    def training_step(self, batch, batch_idx):
        loss = LOSSES[self.name](self, self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(float(outputs["loss"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def scored(name, count=21):
    """In batches of 8. The first starts with all its targets, the second with none, and the last is short."""
    targets = torch.arange(count) * 7 % 4
    targets[[i for i in (5, 8, 9, 10, 11, 13, 17, 19) if i < count]] = -100
    return Scored(name), DataLoader(TensorDataset(torch.randn(count, 6), targets), 8)
