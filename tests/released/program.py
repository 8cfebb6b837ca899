"""A program that uses every name, key, flag and JSON field that the user docs of commit 2275599 show, and no other.

It passes under that commit and must pass under every later one. Run it in an empty folder, with the names of the parts
to run, or with none for all of them.
"""

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning
import torch
import yaml
from PIL import Image
from project import Net, build

import trainperf

HERE = Path(__file__).resolve().parent
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
FUNCTION = f"recipe=custom recipe.target={HERE / 'project.py'}:build"
COMMAND = f"-- {sys.executable} {HERE / 'train.py'}"

# Each setting's values, with the default first. None is "the project's own".
SETTINGS = {
    "precision": ["fp32", "tf32", "bf16", "fp16", "auto", "int8"],
    "channels_last": [False, True],
    "trim_padding": [False, True],
    "checkpointing": ["none", "ops", "selective", "full", "auto", "2full+4ops"],
    "batch_size": [None, 64],
    "micro_batch_size": [None, 4, "auto"],
    "compile": ["none", "default", "blocks", "reduce-overhead", "max-autotune"],
    "fused_optimizer": [False, True],
    "cudnn_benchmark": [False, True],
    "attention": ["auto", "math", "flash", "efficient", "cudnn"],
    "allocator": ["default", "pooled"],
    "threads": [None, 1],
    "accelerator": ["auto", "cpu", "gpu", "cuda", "mps"],
    "devices": [None, 2, (0, 2), "auto"],
    "num_nodes": [1, 2],
    "strategy": ["ddp", "fsdp"],
    "tensor_parallel": [1, 2],
    "loader": ["torch", "dali"],
    "workers": [None, 2],
    "prefetch": [None, 4],
    "cache": ["none", "ram", "disk"],
    "transforms": ["original", "fused"],
    "pin_memory": [None, True, False],
    "persistent_workers": [None, True, False],
}
PRESETS = {
    "baseline": "",
    "fast": "precision=auto channels_last=true fused_optimizer=true cudnn_benchmark=true allocator=pooled",
    "low_memory": "precision=auto checkpointing=full fused_optimizer=true",
}
OTHER_KEYS = """seed=1 max_steps=9 max_epochs=2 experiment=mine tracking_uri=sqlite:///mine.db timeout=10min resume=true
    memory_budget=8GiB save=sharded check=false checkpoint=last.ckpt budget=60 objective=memory tolerance=0.5%
    optimized_metric=val/accuracy mode=inference"""
RECIPES = {
    "convnet": "recipe.lr=0.1 recipe.weight_decay=0 recipe.width=8 recipe.model=resnet18",
    "resnet": "recipe.lr=0.1 recipe.weight_decay=0 recipe.model=timm/resnet18",
    "vit": "recipe.lr=0.1 recipe.weight_decay=0 recipe.width=8 recipe.depth=1 recipe.heads=2 recipe.model=vit_b_16",
    "gpt": "recipe.lr=0.1 recipe.weight_decay=0 recipe.size=gpt2",
    "custom": f"recipe.target={HERE / 'project.py'}:build +recipe.args.width=32",
}
FOR_EVERY_RECIPE = "recipe.metric=val_f1 recipe.goal=min recipe.blocks=[MyBlock] +recipe.trainer.gradient_clip_val=1"
DATA = {
    "digits": "data.size=8",
    "fashion_mnist": "data.size=8 data.root=.",
    "cifar10": "data.size=8 data.root=.",
    "image_folder": """data.size=8 data.root=. data.min_area=0.5 data.flip=false data.val_fraction=0.2
        data.skip_unreadable=true data.layout=classes""",
    "text": "data.size=8 data.root=. data.encoding=cp1252 data.val_bytes=1000",
    "synthetic": "data.size=8 data.samples=64 data.classes=3",
}
HYDRA_FLAGS = "-m --multirun -c --cfg --resolve -p -i --info -cd --config-dir -cp --config-path -cn --config-name"
FLAGS = {
    "run": f"{HYDRA_FLAGS} --json",
    "bench": f"{HYDRA_FLAGS} --json --format --csv",
    "diagnose": f"{HYDRA_FLAGS} --json",
    "tune": f"{HYDRA_FLAGS} --json --output",
    "compare": "--baseline --target --fail-if-slower --fail-if-larger --fail-if-worse --format --csv --json",
    "selftest": "--json",
}

RESULT = """run_id label status reason settings given applied no_effect notes metrics metric goal curve seed_digest config
    inputs logs_percent hardware versions traceback folder checkpoint equivalence"""
EQUIVALENCE = "verdict reason at_fault cause left_out gradient_error weight_error seconds"
COMPARISON = "rows recommendation metric goal overrides failures report"
ROW = """label speedup speedup_low speedup_high verdict runs status samples_per_s peak_mb quality quality_diff quality_low
    quality_high time_to_target_s latency_p50_ms pareto comparable other_workload changed overrides notes rates"""
DIAGNOSIS = """bottleneck findings not_helping phases run_seconds run_parts run_shares stopped metrics report trace evidence
    whole_run"""
FINDING = "message module line overrides gain measured part"
TUNING = """settings file overrides speedup speedup_low speedup_high run_speedup run_seconds baseline_run_seconds
    hours_saved quality quality_reason equivalence metric goal samples_per_s peak_mb baseline_samples_per_s
    baseline_peak_mb setup_s break_even_steps added checks trials skipped finished out_of_time suggested_budget
    first_answer_s notes seconds stopped report"""
METRICS = """speed/samples_per_s speed/step_ms speed/data_wait speed/warmup_s speed/mfu memory/peak_mb memory/weights_mb
    memory/gradients_mb memory/optimizer_mb memory/activations_mb memory/host_mb train/loss train/samples train/seconds
    val/accuracy check/gradient_error check/weight_error"""


def has(record, names):
    """`record` is a dict, an object or a dataclass's type."""
    if isinstance(record, type):
        record = dict.fromkeys([*(field.name for field in dataclasses.fields(record)), *dir(record)])
    missing = set(names.split()) - set(record if isinstance(record, dict) else dir(record))
    assert not missing, f"{sorted(missing)} are missing from {record}"


def cli(line, status=0):
    """What `python -m trainperf LINE` prints. It runs in this process, which saves loading its libraries each time."""
    with mock.patch.object(sys, "argv", ["trainperf", *line.split()]), contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            runpy.run_module("trainperf", run_name="__main__")
        except SystemExit as end:
            assert (end.code or 0) == status, f"trainperf {line}: exit status {end.code}\n{out.getvalue()}"
    return out.getvalue()


def json_of(line):
    own, dashes, command = line.partition(" -- ")
    cli(f"{own} --json out.json{dashes}{command}")
    content = json.loads(Path("out.json").read_text())
    assert content["schema"] == 1
    return content


def config_of(line):
    return yaml.safe_load(cli(f"run {line} --cfg job --resolve"))


def assert_holds(config, overrides):
    for override in overrides.split():
        key, _, value = override.lstrip("+").partition("=")
        found = config
        for part in key.split("."):
            found = found[part]
        assert found == yaml.safe_load(value), override


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_photos():
    for name in "ab":
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(8):
            Image.new("RGB", (20, 20), (30 * number, 0, 0)).save(f"photos/{name}/{number}.jpg")
    write("photos/a/broken.jpg", "no image")


def mlflow_runs(experiment):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def metrics_in_mlflow(experiment):
    return {name: value for run in mlflow_runs(experiment)[1] for name, value in run.data.metrics.items()}


def names():
    assert dataclasses.is_dataclass(trainperf.Settings) and trainperf.Settings.__dataclass_params__.frozen
    for key, values in SETTINGS.items():
        assert getattr(trainperf.Settings(), key) == values[0]
        assert [getattr(trainperf.Settings(**{key: value}), key) for value in values] == values
    spelled = [trainperf.Settings(precision=name).precision for name in (32, "16-mixed", "bf16-mixed", "BF16")]
    assert spelled == ["fp32", "fp16", "bf16", "bf16"]
    has(trainperf.Result, f"{RESULT} ran quality")
    has(trainperf.Comparison, COMPARISON)
    has(trainperf.Diagnosis, DIAGNOSIS)
    has(trainperf.Tuning, TUNING)
    assert issubclass(trainperf.Unsupported, trainperf.ConfigError)
    extras = importlib.metadata.metadata("trainperf").get_all("Provides-Extra")
    assert {"dali", "dali-cu12", "timm", "int8", "optuna", "submitit"} <= set(extras)


def keys():
    settings = " ".join(f"{key}={json.dumps(values[-1])}" for key, values in SETTINGS.items()).replace('"', "")
    assert_holds(config_of(f"{settings} {OTHER_KEYS}"), f"{settings} {OTHER_KEYS}")
    for preset, settings in PRESETS.items():
        assert_holds(config_of(f"preset={preset}"), settings)
    for recipe, own in RECIPES.items():
        assert_holds(config_of(f"recipe={recipe} {own} {FOR_EVERY_RECIPE}"), f"{own} {FOR_EVERY_RECIPE}")
    for data, own in DATA.items():
        assert_holds(config_of(f"recipe={'gpt' if data == 'text' else 'vit'} data={data} {own}"), own)
    assert_holds(config_of(""), "recipe.name=convnet data.name=digits seed=0 experiment=trainperf save=weights")
    cli("run no_such_key=1", status=2)


def config_files():
    write("base.yaml", "seed: 3\nworkers: ${oc.env:NO_SUCH_NAME,2}\n")
    own = "recipe: {name: resnet, lr: 1e-3}\npreset: fast\nbatch_size: 64\nexperiment: resnet-${batch_size}\n"
    write("resnet_fast.yaml", f"defaults: [base]\n{own}")
    assert_holds(config_of("-cn resnet_fast"), "seed=3 recipe.lr=0.001 channels_last=true experiment=resnet-64")
    write("conf/experiment/big.yaml", "# @package _global_\ndefaults:\n  - override /recipe: resnet\nbatch_size: 256\n")
    assert_holds(config_of("-cd conf experiment=big"), "recipe.name=resnet batch_size=256")
    assert_holds(config_of("-cd conf ++experiment=mine"), "experiment=mine")
    write("other/config.yaml", "recipe: vit\nexperiment: ${now:%Y}-${hydra:job.num}-${hydra:runtime.cwd}\n")
    assert config_of("-cp other")["experiment"].endswith(f"-0-{Path.cwd()}")
    trainperf.Settings(channels_last=True).save("settings.yaml")
    assert_holds(config_of("--config-name settings.yaml"), "channels_last=true")


def flags():
    for command, expected in FLAGS.items():
        has(dict.fromkeys(cli(f"{command} --help").replace(",", " ").split()), expected)
    assert cli("ui --help") and cli("exec --help") and cli("cache") and cli("cache clear")
    assert "trainperf" in cli("-sc install=bash") and "trainperf" in cli("-sc install=fish")
    assert "convnet" in cli("run -c all -p recipe")
    for topic in ("config", "defaults", "defaults-tree", "plugins", "searchpath", "all"):
        assert cli(f"run --info {topic}")
    sweep = "hydra.mode=MULTIRUN +hydra.sweeper.params.seed=range(1,5) +hydra.job.env_set.NAME=1 precision=choice(fp32,bf16)"
    assert "MULTIRUN" in cli(f"run {sweep} --cfg hydra")
    optuna = "hydra/sweeper=optuna hydra.sweeper.n_trials=20 hydra.sweeper.direction=maximize"
    optuna += " hydra.sweeper.max_failure_rate=0.5 recipe.lr=tag(log,interval(1e-4,1e-1)) optimized_metric=val/accuracy"
    assert "submitit" in cli(f"run -m {optuna} hydra/launcher=submitit_slurm --cfg hydra")

    trainperf.Settings(channels_last=True).save("settings.yaml")
    words = "settings.yaml preset=fast workers=2 memory_budget=16GB recipe.blocks=[MyBlock]".split()  # noqa: SIM905
    command = [sys.executable, "-m", "trainperf", "exec", *words, "--", sys.executable, "-c", "raise SystemExit(7)"]
    assert subprocess.run(command).returncode == 7


def comparing():
    shutil.copy(HERE / "2275599" / "run.json", "stored.json")
    gates = "--fail-if-slower 99% --fail-if-larger 99% --fail-if-worse 99%"
    compared = json_of(f"compare stored.json recipe.goal=max --baseline defaults --target 0.5 --csv out.csv {gates}")
    has(compared, COMPARISON)
    has(compared["rows"][1], ROW)
    assert "other_workload" in Path("out.csv").read_text() and compared["rows"][1]["overrides"] == [
        "micro_batch_size=4"
    ]
    for form in ("table", "json", "csv", "markdown"):
        assert "micro_batch_size=4" in cli(f"compare stored.json --format {form}")
    comparison = trainperf.compare("stored.json", goal="min")
    assert isinstance(comparison, trainperf.Comparison)
    has(comparison.rows[0], ROW)


def in_your_training_code():
    trainperf.Settings(checkpointing="full", micro_batch_size=4).save("settings.yaml")
    assert trainperf.Settings.load("settings.yaml").micro_batch_size == 4
    own = {"blocks": ["model.0", "model.1"], "memory_budget": "1GB", "sharded_checkpoints": True}
    arguments = {"max_epochs": 2, "gradient_clip_val": 1.0, "accelerator": "cpu", **QUIET}
    attached = trainperf.attach(lightning.Trainer(**arguments), "settings.yaml", **own)
    trainer = trainperf.Trainer(settings="settings.yaml", **own, **arguments)
    for each in (attached, trainer):
        each.fit(*build())
    for outcome in (attached.trainperf, trainer):
        assert outcome.metrics["speed/samples_per_s"] > 0 and outcome.applied["checkpointing"] == "full"
        assert outcome.no_effect == {} and isinstance(outcome.notes, list)
    trainer.save_checkpoint("checkpoint")
    trainperf.export_weights("checkpoint", "weights.pt")
    Net().load_state_dict(torch.load("weights.pt"), strict=True)
    lightning.Trainer(callbacks=[trainperf.ApplySettings(settings="settings.yaml")], **arguments).fit(*build())
    with contextlib.suppress(trainperf.Unsupported):
        trainperf.Trainer(trainperf.Settings(micro_batch_size=3), **arguments).fit(*build())
        raise AssertionError("3 does not divide 8")


def in_a_plain_loop():
    module, loader, _ = build()
    model, optimizer = module.model, module.configure_optimizers()
    settings = {"channels_last": True, "checkpointing": "full", "fused_optimizer": True, "compile": "none"}
    trainperf.optimize(model, optimizer, **settings, blocks=None)
    meter = trainperf.Meter()
    for inputs, labels in meter.watch(loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert meter.metrics["speed/samples_per_s"] > 0 and 0 <= meter.metrics["speed/data_wait"] <= 1
    assert trainperf.describe_layout(torch.zeros(2, 5, 7, 3).permute(0, 3, 1, 2)).layout == "NHWC"


def recipes_as_parts():
    from trainperf.data import ImageFolderDataModule
    from trainperf.recipes import classifier, convnet, gpt, images, resnet, text, vit, zoo

    write_photos()
    arguments = {"size": 16, "batch_size": 2, "min_area": 0.5, "flip": False, "val_fraction": 0.25, "layout": "classes"}
    arguments |= {"skip_unreadable": True, "seed": 1, "drop_last": True, "channels_last": True}
    data = ImageFolderDataModule("photos", **arguments, loader="torch", workers=0, prefetch=None, cache="ram")
    for source in (data, images.digits()):
        module = classifier.Classifier(convnet.ConvNet(num_classes=10, width=8))
        trainperf.Trainer(max_steps=1, limit_val_batches=1, **QUIET).fit(module, source)
    assert (list(data.classes), data.num_classes) == (["a", "b"], 2) and data.skipped and data.left_out >= 0
    named = vit.ViT, zoo.named_model, gpt.GPT, gpt.LanguageModel, text.text_data
    assert all(map(callable, (*named, convnet.build, resnet.build, vit.build, gpt.build)))


def run():
    trial = json_of(f"run experiment=command micro_batch_size=4 cudnn_benchmark=true {COMMAND}")["trials"][0]
    has(trial, f"{RESULT} note_kinds")
    has(trial["equivalence"], EQUIVALENCE)
    has(trial["metrics"], METRICS)
    assert (trial["status"], trial["goal"], trial["equivalence"]["verdict"]) == ("ok", "max", "same")
    assert Path(trial["folder"]).parent.name == "trainperf-runs"
    has(dict.fromkeys(os.listdir(trial["folder"])), "result.json run.json events.jsonl last.ckpt")
    client, (stored,) = mlflow_runs("command")
    has(stored.data.params, "command precision applied.micro_batch_size")
    has(stored.data.tags, "trainperf.task trainperf.format trainperf.inputs status no_effect equivalence hardware")
    has(stored.data.tags, "version.torch")
    # The docs also list log.txt. It is the project's own output, which may hold secrets, and so stays on the machine.
    has({file.path: file for file in client.list_artifacts(stored.info.run_id)}, "config.yaml result.json")
    assert len(trainperf.compare("command").rows) == len(trainperf.compare(trial["run_id"]).rows) == 1


def metrics_of_recipes():
    write_photos()
    photos = "data=image_folder data.root=photos data.size=16 data.skip_unreadable=true batch_size=2 cache=disk"
    trial = json_of(f"run {photos} recipe.width=4 precision=fp16 max_steps=6 check=false")["trials"][0]
    has(trial["metrics"], "speed/cache_fill_s data/skipped_files amp/loss_scale amp/skipped_steps val/loss val/samples")
    text = "recipe=gpt data.size=16 data.val_bytes=500 batch_size=2 max_steps=8 check=false accelerator=cpu"
    trial = json_of(f"run -m {text} devices=1,2")["trials"][1]
    has(
        trial["metrics"],
        "speed/tokens_per_s val/perplexity speed/comm_wait speed/slowest_rank speed/scaling_efficiency",
    )


def from_python():
    def build_with_plan(width):
        module, *loaders = build()
        module.model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))
        module.tensor_parallel_plan = {"model.0": "colwise", "model.1": "rowwise"}
        return module, *loaders

    settings = trainperf.Settings(accelerator="cpu", devices=2, tensor_parallel=2)
    trainer = {"callbacks": [lightning.Callback()]}
    result = trainperf.run(build_with_plan, settings, max_epochs=2, args={"width": 8}, trainer=trainer, check=False)
    assert isinstance(result, trainperf.Result) and result.status == "ok", result.reason
    assert result.ran.tensor_parallel == result.applied["tensor_parallel"] == 2
    assert result.quality == result.metrics["val/accuracy"]
    comparison = trainperf.bench(build, trainperf.Settings(), trainperf.Settings(micro_batch_size=4), budget=1)
    assert [row.status for row in comparison.rows] == ["ok", "ok"] and comparison.rows[1].speedup > 0
    assert isinstance(trainperf.diagnose(build, budget=1), trainperf.Diagnosis)
    choices = dict.fromkeys(SETTINGS) | {"precision": "fp32", "workers": [0]}
    tuning = trainperf.tune(build, budget=600, choices=choices, file="mine.yaml")
    assert isinstance(tuning, trainperf.Tuning) and trainperf.Settings.load(tuning.file) == tuning.settings


def bench():
    compared = json_of(f"bench {FUNCTION} experiment=bench micro_batch_size=null,4 budget=1 --format csv --csv out.csv")
    has(compared, COMPARISON)
    has(compared["rows"][1], ROW)
    has(metrics_in_mlflow("bench"), "bench/speedup bench/rounds train/samples_per_step train/steps_per_epoch")
    json_of("bench mode=inference recipe.width=4 experiment=bench batch_size=64 budget=1")
    has(metrics_in_mlflow("bench"), "latency/p50_ms latency/p95_ms latency/p99_ms")


def diagnose():
    diagnosis = json_of(f"diagnose experiment=diagnose {COMMAND} --epochs 1000")
    has(diagnosis, DIAGNOSIS)
    has(diagnosis["findings"][0], FINDING)
    assert diagnosis["bottleneck"] in ("input", "compute", "optimizer", "communication", "overhead")
    has(diagnosis["run_parts"], "start steps validation")
    has(metrics_in_mlflow("diagnose"), "step/forward_ms run/total_s run/validation_s")


def tune():
    fixed = " ".join(f"{key}=null" for key in SETTINGS if key != "micro_batch_size")
    keys = "micro_batch_size=1,8 budget=120 objective=speed tolerance=1% memory_budget=16GB resume=true max_epochs=1000"
    tuning = json_of(f"tune {FUNCTION} experiment=tune {fixed} {keys} --output mine.yaml")
    has(tuning, TUNING)
    has(tuning["equivalence"], EQUIVALENCE)
    has(yaml.safe_load(Path("mine.yaml").read_text()), "version tuned_for")
    has(dict.fromkeys(os.listdir(Path(tuning["report"]).parent)), "tuned.yaml tuning.json")
    has(metrics_in_mlflow("tune"), "tune/gain train/first_loss train/late_loss bench/speedup_low bench/speedup_high")


def selftest():
    content = json_of("selftest threads")
    has(content, "checks complete hardware versions")
    has(content["checks"][0], "name status detail seconds traceback seen")
    assert content["checks"][0]["status"] == "passed"


WITHOUT_TRIALS = names, keys, config_files, flags, comparing, in_your_training_code, in_a_plain_loop, recipes_as_parts
WITH_TRIALS = run, metrics_of_recipes, from_python, bench, diagnose, tune, selftest

if __name__ == "__main__":
    os.environ["TRAINPERF_CACHE"] = str(Path("cache").resolve())
    parts = {part.__name__: [part] for part in (*WITHOUT_TRIALS, *WITH_TRIALS)} | {"quick": WITHOUT_TRIALS}
    for name in sys.argv[1:] or ["quick", *(part.__name__ for part in WITH_TRIALS)]:
        for part in parts[name]:
            part()
