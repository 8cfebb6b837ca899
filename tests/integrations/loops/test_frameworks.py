"""The same training under each framework, and the table in docs/frameworks.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import free_port
from torch.utils.data import DataLoader
from watched import Sentences, bert, distance, plain, watched

import trainperf
from trainperf.settings import DEFAULTS


def in_torch(model, dataset):
    loader, optimizer = DataLoader(dataset, 6, shuffle=True), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for index, batch in enumerate(loader):
            (model(**batch).loss / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


def in_accelerate(model, dataset, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(dataset, 6, shuffle=True)
    )
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.save_state("state")
    return model


def in_fabric(model, dataset, **options):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", **options)
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = fabric.setup_dataloaders(DataLoader(dataset, 6, shuffle=True))
    for _ in range(2):
        for index, batch in enumerate(loader):
            fabric.backward(wrapped(**batch).loss / 2)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


def in_huggingface(model, dataset, subclass=lambda base: base, **options):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.1,
        eval_strategy="epoch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    model.trainer = [subclass(Trainer)(model, arguments, train_dataset=dataset, eval_dataset=dataset)]
    model.trainer[0].train()
    return model


FRAMEWORKS = {"torch": in_torch, "accelerate": in_accelerate, "fabric": in_fabric, "huggingface": in_huggingface}
every_framework = pytest.mark.parametrize("name", FRAMEWORKS)
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def text(name, **options):
    return lambda: FRAMEWORKS[name](bert(), Sentences(), **options)


@every_framework
def test_loader_settings_change_no_bit(name):
    model, loop = watched(text(name), {"workers": 1}, on_begin=lambda loop: setattr(loop, "name", loop.framework))
    assert (loop.name, loop.monitor.steps, loop.monitor.samples, loop.no_effect) == (name, 4, 48, {})
    original = plain(text(name))
    assert distance(model, original) == 0
    logged = original.trainer[0].state.log_history[-1]["train_loss"] if name == "huggingface" else 0.7
    assert loop.monitor.loss == pytest.approx(logged, abs=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FRAMEWORKS),
        ("accelerate", {"mixed_precision": "bf16"}),
        ("fabric", {"precision": "bf16-mixed"}),
        ("huggingface", {"bf16": True}),
    ],
)
def test_padding_is_skipped(name, options):
    settings = {"trim_padding": True, "checkpointing": "full", "fused_optimizer": True}
    model, loop = watched(text(name, **options), settings)
    assert not loop.no_effect and loop.applied["precision"] == ("bf16" if options else "fp32")
    assert distance(model, plain(text(name, **options))) < (1e-3 if options else 1e-5)


@pytest.mark.exhaustive
def test_the_trainer_resumes_within_an_epoch_as_it_would_have():
    def script(resume):
        trainer = in_huggingface(bert(), Sentences(), save_steps=1).trainer[0]
        resumed = type(trainer)(bert(), trainer.args, train_dataset=Sentences(), eval_dataset=Sentences())
        resumed.train(resume)
        return resumed.model

    settings = {"workers": 1, "checkpointing": "full"}
    model, loop = watched(lambda: script("out/checkpoint-1"), settings)
    assert loop.monitor.steps == 3 and not loop.no_effect
    assert distance(model, plain(lambda: script("out/checkpoint-1"))) == 0


def in_lightning(model, dataset, settings):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    trainer = trainperf.attach(lightning.Trainer(max_epochs=2, barebones=True), trainperf.Settings(**settings))
    trainer.trainperf.skips_failures = True
    trainer.fit(module, DataLoader(dataset, 6, shuffle=True))
    return trainer.trainperf.no_effect


def test_the_table_of_settings_is_true():
    page = (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if "| yes |" in line]
    cells = {name: row for row in rows for name in re.findall("`(.*?)`", row[0])}
    assert {name.partition("=")[0] for name in cells} == DEFAULTS.keys()
    values = {"workers": 1, "prefetch": 3, "cache": "ram", "checkpointing": "full", "threads": 1}
    values |= {"attention": "math", "matmul": "onednn", "convolution": "winograd", "allocator": "default"}
    values |= {"loader": "torch", "compile": "none", "guard": "default", "transforms": "original"}
    values |= {"batch_size": 4, "micro_batch_size": 2, "accelerator": "cpu", "strategy": "fsdp"}
    values |= dict.fromkeys(("devices", "num_nodes", "tensor_parallel"), 2)

    def settings(names):
        return dict(name.split("=") if "=" in name else (name, values.get(name, True)) for name in names)

    for column, name in enumerate(FRAMEWORKS, 2):
        working = settings(key for key in cells if cells[key][column] == "yes" and key != "precision=tf32")
        if column == 2:
            skipped_by_lightning = in_lightning(bert(), Sentences(), working)
        assert watched(text(name), working, skips_failures=True)[1].no_effect.keys() == skipped_by_lightning.keys()
        refused = [key for key in cells if cells[key][column] == "no"]
        reasons = {key.partition("=")[0]: cells[key][-1] for key in refused}
        assert watched(text(name), settings(refused))[1].no_effect == reasons


def test_what_a_subclass_of_the_trainer_collects_is_not_disturbed_by_checks():
    def collecting(base):
        class Collecting(base):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.losses = {"train": [], "eval": []}

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                labels = inputs.pop("labels")
                outputs = model(**inputs)
                loss = torch.nn.functional.cross_entropy(outputs.logits, labels)
                self.losses["train" if model.training else "eval"].append(loss.item())
                return (loss, outputs) if return_outputs else loss

        return Collecting

    script = text("huggingface", subclass=collecting)
    model, loop = watched(script, {"trim_padding": True, "checkpointing": "full"})
    assert not loop.no_effect
    for stage, losses in plain(script).trainer[0].losses.items():
        assert model.trainer[0].losses[stage] == pytest.approx(losses, rel=1e-4)


@pytest.mark.exhaustive
def test_two_ranks_train_as_they_did():
    folder = Path(__file__).parent
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", folder / "two_ranks_loop.py"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(folder.parents[1])}, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-6000:]
