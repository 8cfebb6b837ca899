"""One job under Hugging Face's Trainer, Accelerate, Fabric and DDP."""

import sys

import torch
from own_loops import record
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Net(nn.Sequential):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def loop(model, optimizer, loader, backward, validation=()):
    for _ in range(4):
        model.train()
        for batch in loader:
            backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            for batch in validation:
                model(**batch)


def huggingface(model, rows):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=4,
        learning_rate=0.01,
        eval_strategy="epoch",
        save_steps=10,
        report_to="tensorboard",
        use_cpu=True,
    )

    def accuracy(predicted):
        return {"accuracy": (predicted.predictions.argmax(1) == predicted.label_ids).mean()}

    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=accuracy).train()


def accelerate(model, rows):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(rows, 8, shuffle=True), DataLoader(rows, 8)
    model, optimizer, loader, validation = accelerator.prepare(*parts)
    loop(model, optimizer, loader, accelerator.backward, validation)


def fabric(model, rows):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loop(model, optimizer, fabric.setup_dataloaders(DataLoader(rows, 4, shuffle=True)), fabric.backward)


def ddp(model, rows):
    """The first rank validates alone."""
    torch.distributed.init_process_group("gloo")
    loader = DataLoader(rows, 4, sampler=torch.utils.data.DistributedSampler(rows))
    validation = DataLoader(rows, 8) if torch.distributed.get_rank() == 0 else ()
    model = nn.parallel.DistributedDataParallel(model)
    loop(model, torch.optim.AdamW(model.parameters()), loader, torch.Tensor.backward, validation)
    torch.distributed.destroy_process_group()


def lightning(model, rows, fits=True):
    """It makes its optimizer, and looks at a batch, before it trains."""
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    module, optimizer, loader = Module(), torch.optim.AdamW(model.parameters()), DataLoader(rows, 8)
    module.net = model
    model(**next(iter(loader)))
    if fits:
        Trainer(max_epochs=4, accelerator="cpu").fit(module, loader)
    else:
        loop(model, optimizer, loader, torch.Tensor.backward)


def lightning_module_in_a_loop(model, rows):
    lightning(model, rows, fits=False)


def main(arguments):
    record("start")
    torch.manual_seed(0)
    model = Net(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    globals()[arguments[0]](model, [{"x": x, "labels": int(x[0] > 0)} for x in torch.randn(96, 6)])
    record("after_fit")
    torch.save(model.state_dict(), "final.pt")


if __name__ == "__main__":
    main(sys.argv[1:])
