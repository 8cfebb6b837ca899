"""A script as users write it, for `selftest` to run as a command. It knows nothing of trainperf.

Its arguments are the accelerator, the devices and the strategy. It writes trained.json in the working folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Encoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(32, 4)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.head(self.layers(batch[0]).mean(1)), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero:
            weights = nn.utils.parameters_to_vector(self.parameters()).tolist()
            is_fused = bool(self.trainer.optimizers[0].param_groups[0]["fused"])
            seen = {"device": self.device.type, "ranks": self.trainer.world_size, "fused": is_fused}
            Path("trained.json").write_text(json.dumps(seen | {"weights": weights}))


if __name__ == "__main__":
    accelerator, devices, strategy = sys.argv[1:]
    Path("trained.json").write_text("{}")
    lightning.seed_everything(0)
    inputs = torch.randn(256, 8, 32)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :, :4].mean(1).argmax(1)), 16, shuffle=True)
    trainer = lightning.Trainer(accelerator=accelerator, devices=int(devices), strategy=strategy, max_epochs=2)
    trainer.fit(Encoder(), loader)
