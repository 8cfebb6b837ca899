"""A program that uses every name that the docs of trainperf 0.1.0 gave. It runs unchanged under that release."""

import dataclasses
from pathlib import Path

import lightning
import torch
from PIL import Image
from project import build

import trainperf
from trainperf.analysis.comparison import Comparison, Row
from trainperf.analysis.diagnose import Diagnosis
from trainperf.analysis.findings import Finding
from trainperf.analysis.gate import Check
from trainperf.analysis.search import Added
from trainperf.analysis.tuning import Tried, Tuning
from trainperf.data import ImageFolderDataModule
from trainperf.recipes import classifier, convnet, gpt, images, resnet, text, vit, zoo
from trainperf.records.trial import Result

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SETTINGS = {
    "precision": "fp32",
    "channels_last": False,
    "checkpointing": "none",
    "batch_size": None,
    "compile": "none",
    "micro_batch_size": None,
    "fused_optimizer": False,
    "cudnn_benchmark": False,
    "attention": "auto",
    "allocator": "default",
    "threads": None,
    "accelerator": "auto",
    "devices": None,
    "num_nodes": 1,
    "strategy": "ddp",
    "tensor_parallel": 1,
    "loader": "torch",
    "workers": None,
    "prefetch": None,
    "cache": "none",
}
FIELDS = {
    Result: """run_id label status reason settings applied no_effect notes metrics metric goal curve config hardware
        versions traceback folder checkpoint""",
    Comparison: "rows recommendation overrides failures report",
    Row: """label speedup speedup_low speedup_high verdict runs status samples_per_s peak_mb quality quality_diff
        quality_low quality_high time_to_target_s latency_p50_ms pareto overrides notes rates""",
    Diagnosis: "bottleneck findings not_helping phases metrics report trace evidence",
    Finding: "message module line overrides gain measured",
    Tuning: """settings file overrides speedup speedup_low speedup_high quality quality_reason samples_per_s peak_mb
        baseline_samples_per_s baseline_peak_mb setup_s break_even_steps added checks trials skipped notes seconds
        stopped report""",
    Added: "settings gain memory",
    Check: "verdict reason label steps baseline values difference",
    Tried: "label status outcome gain samples_per_s peak_mb run_id",
}


def records():
    for record, names in FIELDS.items():
        assert set(names.split()) <= {field.name for field in dataclasses.fields(record)}, record
    assert trainperf.Settings(**SETTINGS) == trainperf.Settings()
    assert issubclass(trainperf.Unsupported, trainperf.ConfigError) and trainperf.__version__


def in_your_training_code():
    trainperf.Settings(checkpointing="full", micro_batch_size=4, accelerator="cpu").save("settings.yaml")
    trainer = trainperf.Trainer(
        trainperf.Settings.load("settings.yaml"),
        blocks=["model.0", "model.1"],
        memory_budget="1GB",
        sharded_checkpoints=True,
        max_epochs=2,
        gradient_clip_val=1.0,
        **QUIET,
    )
    trainer.fit(*build())
    assert isinstance(trainer, lightning.Trainer) and trainer.metrics["speed/samples_per_s"] > 0
    assert trainer.applied["checkpointing"] == "full" and trainer.no_effect == {} and isinstance(trainer.notes, list)
    trainer.save_checkpoint("checkpoint")
    trainperf.export_weights("checkpoint", "weights.pt")
    build()[0].load_state_dict(torch.load("weights.pt"), strict=True)


def in_a_plain_loop():
    module, loader, _ = build()
    optimizer = module.configure_optimizers()
    trainperf.optimize(module.model, optimizer, checkpointing="full", fused_optimizer=True, compile="none", blocks=None)
    meter = trainperf.Meter()
    for inputs, labels in meter.watch(loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module.model(inputs), labels).backward()
        optimizer.step()
    assert meter.metrics["speed/samples_per_s"] > 0 and 0 <= meter.metrics["speed/data_wait"] <= 1
    assert trainperf.describe_layout(torch.zeros(2, 5, 7, 3).permute(0, 3, 1, 2)).layout == "NHWC"


def parts():
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (20, 20), (60 * number, 0, 0)).save(f"photos/{name}/{number}.jpg")
    data = ImageFolderDataModule(
        "photos",
        size=16,
        batch_size=2,
        min_area=0.5,
        flip=False,
        val_fraction=0.25,
        skip_unreadable=True,
        seed=1,
        drop_last=True,
        loader="torch",
        workers=0,
        prefetch=None,
        cache="ram",
        channels_last=True,
    )
    for source in (data, images.digits()):
        module = classifier.Classifier(convnet.ConvNet(num_classes=10, width=8))
        trainperf.Trainer(max_steps=1, limit_val_batches=1, **QUIET).fit(module, source)
    assert (list(data.classes), data.num_classes) == (["a", "b"], 2) and not data.skipped
    named = vit.ViT, zoo.named_model, gpt.GPT, gpt.LanguageModel, text.text_data
    assert all(map(callable, (*named, convnet.build, resnet.build, vit.build, gpt.build)))


def commands():
    plain, split = trainperf.Settings(), trainperf.Settings(micro_batch_size=4)
    recipe = {"args": {}, "metric": "val_acc", "goal": "max", "blocks": None, "trainer": {"gradient_clip_val": 1.0}}
    options = {"seed": 1, "max_steps": 12, "max_epochs": 2, "experiment": "old", "tracking_uri": "sqlite:///old.db"}
    options |= {"timeout": 300, "memory_budget": "1GB", "resume": False, "save": "full", "checkpoint": None}
    results = [trainperf.run(build, settings, **recipe, **options) for settings in (plain, split)]
    for result in results:
        assert isinstance(result, Result) and result.status == "ok", result.reason
        assert result.quality == result.metrics["val_acc"] and result.metrics["memory/peak_mb"] > 0

    compared = trainperf.compare(
        "old",
        tracking_uri="sqlite:///old.db",
        baseline=results[0].run_id,
        target=0.5,
        report="report.html",
        fail_if_slower="99%",
        fail_if_larger="99%",
        fail_if_worse="1%",
    )
    assert isinstance(compared, Comparison) and compared.rows[1].overrides == ["micro_batch_size=4"]
    assert compared.failures == [] and Path(compared.report).exists()

    raced = trainperf.bench(build, plain, split, budget=1, mode="train")
    assert [row.status for row in raced.rows] == ["ok", "ok"] and raced.rows[1].speedup > 0

    diagnosis = trainperf.diagnose(build, budget=1)
    assert isinstance(diagnosis, Diagnosis) and diagnosis.evidence["replayed_ms"] > 0 and diagnosis.phases["forward"]

    fixed = {key: value for key, value in SETTINGS.items() if key != "channels_last"}
    tuned = trainperf.tune(build, choices=fixed, file="tuned.yaml", budget=120, objective="speed", tolerance="1%")
    assert isinstance(tuned, Tuning) and trainperf.Settings.load(tuned.file) == tuned.settings == plain


if __name__ == "__main__":
    for use in (records, in_your_training_code, in_a_plain_loop, parts, commands):
        use()
