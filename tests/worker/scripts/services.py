"""A project that reports to W&B and MLflow, through loggers and directly, and saves a Hugging Face model."""

import os

import lightning
import mlflow
import torch
import transformers
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from ranks import Net, record
from torch.utils.tensorboard import SummaryWriter


class Reporting(Net):
    def on_train_epoch_end(self):
        if not isinstance(self.logger, WandbLogger):
            return
        wandb.log({"epoch": self.current_epoch})
        mlflow.log_metric("epoch", self.current_epoch)
        writer.add_scalar("epoch", self.current_epoch)
        self.logger.log_image("pictures", [torch.zeros(3, 4, 4)])
        self.loggers[1].experiment.log_text(self.loggers[1].run_id, "text", "text.txt")
        assert os.path.isdir(wandb.run.dir) and os.path.isdir(self.logger.experiment.dir)
        language_model.lm_head.weight.data.fill_(self.current_epoch)
        language_model.save_pretrained("exported")
        assert transformers.GPT2LMHeadModel.from_pretrained("exported").lm_head.weight.mean() == self.current_epoch


record("start")
wandb.login()
wandb.init(project="mine", mode="online", config={"batch_size": 4})
mlflow.set_experiment("mine")
writer = SummaryWriter("board")
language_model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
with mlflow.start_run():
    trainer = lightning.Trainer(accelerator="cpu", logger=[WandbLogger(log_model="all"), MLFlowLogger("mine")])
    trainer.logger.watch(module := Reporting())
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 2), wandb.config.batch_size))
