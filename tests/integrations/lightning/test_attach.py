import functools
import gc
import importlib
import pickle
import sys
import warnings
from pathlib import Path

import lightning
import projects
import pytest
import torch
from helpers import QUIET, distance, fit, photo_folder
from torch import nn
from torch.nn import functional as F

import trainperf
from trainperf import ConfigError, Settings, Unsupported
from trainperf.data import ImageFolderDataModule


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


@functools.cache
def net_of(package):
    class Net(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.dtypes = projects.cnn("batch", 0.3)[0].model, set()

        def training_step(self, batch, batch_idx):
            logits = self.model(batch[0])
            self.dtypes.add(logits.dtype)
            return F.cross_entropy(logits, batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.model(batch[0]), batch[1]))

        def train_dataloader(self):
            return projects.loaders(3, 12, 12, count=40)[0]

        def val_dataloader(self):
            return projects.loaders(3, 12, 12)[1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Net


def train(package, make_trainer, **arguments):
    package.seed_everything(0)
    module, trainer = net_of(package)(), make_trainer(**QUIET | {"max_epochs": 2, "accelerator": "cpu"} | arguments)
    trainer.fit(module)
    return module, trainer


def attached(package, settings):
    return lambda **arguments: trainperf.attach(package.Trainer(**arguments), settings)


@pytest.mark.parametrize(
    "arguments", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": "bf16-mixed"}], ids=len
)
def test_default_settings_change_not_one_bit(package, arguments):
    plain, _ = train(package, package.Trainer, **arguments)
    for make in (attached(package, Settings()), trainperf.Trainer):
        module, trainer = train(package, make, **arguments)
        assert distance(module, plain) == 0 and isinstance(trainer, package.Trainer)
        assert trainer.trainperf.metrics["speed/samples_per_s"] > 0 and not trainer.trainperf.notes


def test_a_given_key_overrides_the_project_and_an_absent_one_leaves_it(package):
    own = {"precision": "bf16-mixed", "accumulate_grad_batches": 2}
    module, trainer = train(package, attached(package, Settings(threads=1)), **own)
    assert module.dtypes == {torch.bfloat16}
    assert (trainer.trainperf.applied["precision"], trainer.trainperf.applied["batch_size"]) == ("bf16", 16)
    with pytest.warns(UserWarning, match="precision=fp32 overrides the project's own bf16"):
        module, trainer = train(package, attached(package, Settings(precision="fp32", batch_size=20)), **own)
    assert module.dtypes == {torch.float32} and trainer.global_step == 4
    assert (trainer.trainperf.applied["precision"], trainer.trainperf.applied["batch_size"]) == ("fp32", 20)
    assert "batch_size=20 overrides the project's own 16." in trainer.trainperf.notes


def test_a_data_modules_own_loader_is_left_or_overridden():
    root = photo_folder("photos", 4, 4)

    def build():
        return projects.cnn()[0], ImageFolderDataModule(root, 12, batch_size=2, loader="dali", cache="ram")

    for given, ran in (
        ({}, ("dali", "ram")),
        ({"loader": "torch"}, ("torch", "ram")),
        ({"cache": "none"}, ("dali", "none")),
    ):
        _, trainer = fit(build, given, max_epochs=1)
        assert (trainer.applied["loader"], trainer.applied["cache"]) == ran
        assert (trainer.train_dataloader.loader, trainer.train_dataloader.cache) == ran


def test_a_loader_worker_survives_the_dali_pipeline_of_an_earlier_fit():
    root = photo_folder("photos", 4, 4)
    gc.disable()
    try:
        fit(lambda: (projects.cnn()[0], ImageFolderDataModule(root, 12, batch_size=2)), {"loader": "dali"}, max_steps=1)
        loader = torch.utils.data.DataLoader([1, 2], num_workers=1, timeout=20, worker_init_fn=lambda _: gc.collect())
        assert [int(batch) for batch in loader] == [1, 2]
    finally:
        gc.enable()


def test_a_path_serves_for_settings_and_every_technique_works_on_both_imports(package):
    Settings(precision="fp16", channels_last=True, checkpointing="full", fused_optimizer=True, workers=1).save("s.yaml")
    for make in (attached(package, "s.yaml"), functools.partial(trainperf.Trainer, Path("s.yaml"))):
        module, trainer = train(package, make, gradient_clip_val=1, max_epochs=1)
        assert module.dtypes == {torch.float16} and not trainer.trainperf.no_effect
        assert trainer.validate(module, verbose=False)[0]["val_loss"] > 0


def test_our_trainer_takes_the_callbacks_and_logger_of_either_import(package):
    saver, logger = package.callbacks.ModelCheckpoint("best", monitor="val_loss"), package.loggers.CSVLogger("logs")
    _, trainer = train(package, trainperf.Trainer, callbacks=[saver], logger=logger, enable_checkpointing=True)
    assert isinstance(trainer, trainperf.Trainer) and trainer.checkpoint_callbacks == [saver]
    assert Path(saver.best_model_path).exists() and "speed/step_ms" in Path(logger.log_dir, "metrics.csv").read_text()


def test_what_is_changed_on_our_trainer_before_fit_holds_for_either_import(package):
    def make(**arguments):
        trainer = trainperf.Trainer(**arguments)
        trainer.fit_loop.max_epochs, trainer.limit_train_batches = 3, 2
        trainer.callbacks.append(package.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: epochs.append(1)))
        return trainer

    epochs = []
    assert train(package, make)[1].global_step == 6 and len(epochs) == 3


def test_two_imports_in_one_trainer_are_named():
    import pytorch_lightning

    trainer = trainperf.Trainer(callbacks=[lightning.pytorch.callbacks.Timer()], **QUIET)
    with pytest.raises(ConfigError, match="Import them all from one"):
        trainer.fit(net_of(pytorch_lightning)())


def test_attaching_again_joins_the_keys():
    trainer = trainperf.attach(
        trainperf.Trainer(Settings(threads=1, precision="bf16"), **QUIET), Settings(precision=32)
    )
    trainer.fit_loop.max_epochs = 1
    trainer.fit(*projects.mlp())
    assert (trainer.applied["threads"], trainer.applied["precision"], len(trainer.callbacks)) == (1, "fp32", 1)


def test_attach_moves_a_trainer_and_keeps_its_strategys_options(package):
    strategy = package.strategies.DDPStrategy(bucket_cap_mb=7)
    trainer = package.Trainer(accelerator="cpu", devices=2, strategy=strategy, precision="bf16-mixed", **QUIET)
    trainperf.attach(trainer, Settings(devices=4))
    assert (trainer.world_size, trainer.precision, trainer.strategy._ddp_kwargs) == (
        4,
        "bf16-mixed",
        {"bucket_cap_mb": 7},
    )
    trainperf.attach(trainer, Settings(strategy="fsdp", precision="fp16"))
    assert type(trainer.strategy).__name__ == "ShardedStrategy"
    assert isinstance(trainer.strategy, package.strategies.DDPStrategy)
    assert pickle.loads(pickle.dumps(trainer.precision_plugin)).scaler is not None


def test_an_attached_trainer_can_be_sent_to_a_spawned_rank(package):
    trainer = trainperf.attach(package.Trainer(**QUIET, max_epochs=1), Settings(precision="bf16", micro_batch_size=4))
    copied = pickle.loads(pickle.dumps(trainer))
    copied.fit(net_of(package)())
    assert copied.trainperf.applied["micro_batch_size"] == 4 and trainer.global_step == 0


@pytest.mark.parametrize("wrong", [nn.Linear(1, 1), Settings()])
def test_attach_names_a_wrong_argument(wrong):
    with pytest.raises(ConfigError, match="takes a Lightning Trainer first"):
        trainperf.attach(wrong, Settings())


def cli(package, monkeypatch, *words, **options):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    quiet = [f"--trainer.{key}={value}" for key, value in QUIET.items()]
    runner = importlib.import_module(f"{package.__name__}.cli").LightningCLI
    words = ["fit", "--seed_everything=0", "--trainer.max_epochs=1", *quiet, *words]
    with warnings.catch_warnings(action="ignore"):
        return runner(net_of(package), args=words, save_config_callback=None, **options)


def test_a_settings_file_in_a_lightning_cli_config(package, monkeypatch):
    Settings(precision="bf16", fused_optimizer=True).save("tuned.yaml")
    entry = "{class_path: trainperf.ApplySettings, init_args: {settings: tuned.yaml}}"
    Path("faster.yaml").write_text(f"trainer:\n  callbacks:\n    - {entry}\n")
    run = cli(package, monkeypatch, "--config=faster.yaml")
    assert run.model.dtypes == {torch.bfloat16} and run.trainer.trainperf.applied["fused_optimizer"]
    assert not run.trainer.optimizers[0].param_groups[0]["fused"]
    assert run.trainer.validate(run.model, verbose=False) and run.trainer.trainperf.metrics["val/samples"] == 13


def test_our_trainer_as_the_trainer_class_of_lightning_cli(monkeypatch):
    Settings(precision="bf16").save("tuned.yaml")
    run = cli(lightning.pytorch, monkeypatch, "--trainer.settings=tuned.yaml", trainer_class=trainperf.Trainer)
    assert run.model.dtypes == {torch.bfloat16} and run.trainer.settings.given() == {"precision": "bf16"}


def test_a_settings_file_in_a_hydra_config(package):
    from hydra.utils import instantiate

    Settings(precision="bf16").save("tuned.yaml")
    callback = {"_target_": "trainperf.ApplySettings", "settings": "tuned.yaml"}
    timer = {"_target_": f"{package.__name__}.callbacks.Timer"}
    for config in (
        {"_target_": "trainperf.Trainer", "settings": "tuned.yaml", "callbacks": [timer], "_convert_": "all"},
        {"_target_": f"{package.__name__}.Trainer", "callbacks": [callback], "_convert_": "all"},
    ):
        assert train(package, functools.partial(instantiate, config), max_epochs=1)[0].dtypes == {torch.bfloat16}


def test_the_callback_refuses_to_move_the_trainer():
    Settings(devices=2).save("tuned.yaml")
    with pytest.raises(Unsupported, match="trainperf exec"):
        fit(projects.mlp, callbacks=[trainperf.ApplySettings("tuned.yaml")])


def test_a_batch_or_a_logger_that_cannot_be_read_costs_a_figure_only():
    class Sealed:
        def __init__(self, rows):
            self.open = lambda: torch.utils.data.default_collate(rows)

        def __getattribute__(self, name):
            if name == "__dict__":
                raise PermissionError
            return super().__getattribute__(name)

    class Opening(projects.Supervised):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def training_step(self, batch, batch_idx):
            return super().training_step(batch.open(), batch_idx)

    class Choosy(lightning.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            raise ValueError("no slashes")

    def build():
        return Opening(nn.Linear(6, 4)), projects.loaders(6, collate_fn=Sealed)[0]

    module, trainer = fit(build, {}, logger=Choosy())
    assert distance(module, fit(build)[0]) == 0 and any("Choosy" in note for note in trainer.notes)


@pytest.mark.parametrize("teacher_first", [False, True])
def test_bf16_keeps_one_cast_of_a_weight_and_still_its_gradient(teacher_first):
    class Iterating(projects.Supervised):
        def training_step(self, batch, batch_idx):
            with torch.set_grad_enabled(not teacher_first):
                state = self.model(batch[0])
            for _ in range(20):
                state = self.model(state.sin())
            return state.float().square().mean()

    def build():
        return Iterating(nn.Linear(256, 256)), projects.loaders(256, count=16, batch=2)[0]

    module, trainer = fit(build, {"precision": "bf16"}, max_epochs=1)
    assert module.model.weight.grad.norm() > 0
    if trainer.precision_plugin.caches_casts:
        assert trainer.metrics["memory/activations_mb"] < 3 * 256 * 256 * 2 / 2**20


def test_settings_apply_to_a_validation_that_no_fit_came_before():
    def check_layout(trainer, module):
        layouts.append(module.model[0].weight.is_contiguous())

    layouts, (module, _, loader) = [], projects.cnn()
    watcher = lightning.pytorch.callbacks.LambdaCallback(on_validation_start=check_layout)
    trainperf.Trainer(Settings(channels_last=True), callbacks=[watcher], **QUIET).validate(
        module, loader, verbose=False
    )
    assert layouts == [False]
