"""Credentials are hidden, and nothing else is."""

import base64
import json
import os
import random
import shlex
import string
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainperf.cli.main import main
from trainperf.records.trial import Result
from trainperf.tracking.secrets import hidden_digests, hide, hide_command, hide_config, hide_named, secrets_in
from trainperf.tracking.trial_folder import TrialFolder

HARMLESS = {
    "experts_per_token": 16,
    "expertsPerToken": "1,16",
    "flops_token": 2_000_000_000,
    "drop_token": 0.1,
    "noise_sig": "1e-3",
    "token": 512,
    "keep_token": [1, 2],
    "pool_token": "attention_pool",
    "summary_token": "mean",
    "turn_token": "<|im_start|>",
    "signature": "v2",
    "credentials": "service-account.json",
    "api_key": "${oc.env:KEY}",
    "sort_key": "length_bucket",
    "a": "abfs://container@account.example/data",
    "b": "http://127.0.0.1:8080/models/bert@v2",
    "c": "https://data.example/x?mail=a@b.example&max_token=512",
    "d": "hf://datasets/org/name@main",
    "e": "ssh://git@code.example/a.git",
}


@pytest.mark.parametrize("key", HARMLESS)
def test_hyperparameters_stay(key):
    config = {f"recipe.args.{key}": HARMLESS[key]}
    assert hide(config) == config and not hidden_digests(config)
    words = ["python", "t.py", f"--{key.replace('_', '-')}", str(HARMLESS[key]), f"+model.{key}={HARMLESS[key]}"]
    assert hide_command(words) == shlex.join(words)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("seed=0 recipe.args.hf_token=hf_abc lr=1", "seed=0 recipe.args.hf_token=*** lr=1"),
        ('{"api_key": "a b", "n": "1"}', '{"api_key": "***", "n": "1"}'),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("Server=db;Password=abc==;Port=1", "Server=db;Password=***;Port=1"),
        ("https://ghp_0123456789abcdefghijk@code.example/a", "https://***@code.example/a"),
        ("url=https://x.example/a?X-Amz-Signature=0a1b2c3d4e&n=1", "url=https://x.example/a?X-Amz-Signature=***&n=1"),
        ("http://me:1234/abc@127.0.0.1:5000", "http://***@127.0.0.1:5000"),
        ("postgresql://me@corp.example:a b@db/runs", "postgresql://***@db/runs"),
        ("s3://k:a/b@bucket/x,s3://k:c@other/y", "s3://***@bucket/x,s3://***@other/y"),
    ],
)
def test_credentials_in_text(text, shown):
    assert hide(text) == shown


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab1/@#?:&=%+.!$", min_size=6, max_size=14), st.sampled_from(["127.0.0.1:5000", "db.example/runs"]))
def test_any_password_in_a_uri(password, place):
    if "://" not in f":{password}":
        uri = f"postgresql://me:{password}@{place}"
        assert hide(f"Cannot use {uri} now") == f"Cannot use postgresql://***@{place} now"
        assert password in secrets_in({"tracking_uri": uri})


def test_the_composed_config_shows_no_password(capsys):
    words = ["run", "--cfg", "job", "recipe=custom", "recipe.target=a:b", "+recipe.args.experts_per_token=16"]
    assert main([*words, "tracking_uri='postgresql://me:ab/cd@ef@127.0.0.1/runs'"]) == 0
    printed = capsys.readouterr().out
    assert "postgresql://***@127.0.0.1/runs" in printed and "experts_per_token: 16" in printed


def test_a_password_that_is_a_plain_word_or_number_damages_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "training")
    monkeypatch.setenv("OTHER_PASSWORD", "100000")
    config = {"data.root": "/data/training", "command": "python t.py --steps 100000 --split training"}
    secrets = secrets_in(config)
    assert hide_config(config, secrets) == config
    assert hide("0.100000, 1000000, pretraining, login 100000", secrets) == "0.100000, 1000000, pretraining, login ***"
    figures = {"loss_per_token": 2.5, "val/secret": 3, "token": 100000}
    trial_folder = TrialFolder.create(tmp_path, store="", experiment="", asked={}, tags={})
    result = trial_folder.finish(Result(status="ok", metrics=figures, checkpoint="/training/last.ckpt"), secrets)
    assert (result.metrics, result.checkpoint) == (figures, "/training/last.ckpt")


def test_hidden_values_still_tell_configs_apart():
    configs = [{"recipe.args.route_token": name} for name in ("round_robin", "load_balanced", "round_robin")]
    first, second, third = (hidden_digests(config) for config in configs)
    assert hide(configs[0]) == hide(configs[1]) and first == third != second


def test_a_digest_cannot_confirm_a_guess_on_another_machine(tmp_path, monkeypatch):
    digests = []
    for machine in ("here", "elsewhere"):
        (tmp_path / machine).mkdir()
        (tmp_path / machine / f"digest-key-{os.getuid()}").write_text(machine)
        monkeypatch.setenv("TRAINPERF_CACHE", str(tmp_path / machine))
        digests.append(hidden_digests({"command": "python t.py --password hunter2"}))
    here, elsewhere = (Result(status="ok", inputs={"hidden": digest}) for digest in digests)
    assert not set(digests[0].values()) & set(digests[1].values()) and not here.changed_inputs(elsewhere, "hidden")
    monkeypatch.setenv("TRAINPERF_CACHE", str(tmp_path / "new"))
    assert hidden_digests({"password": "a"}) != hidden_digests({"password": "b"})
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "new").iterdir()] == [0]


def made_up_keys(seed):
    """One key in each of many services' formats."""
    rng = random.Random(seed)

    def draw(count, alphabet=string.ascii_letters + string.digits):
        return "".join(rng.choices(alphabet, k=count))

    def url_safe(count):
        return draw(count, string.ascii_letters + string.digits + "-_")

    def hexadecimal(count):
        return draw(count, "0123456789abcdef")

    return {
        "hugging face": f"hf_{draw(34, string.ascii_letters)}",
        "openai": f"sk-proj-{url_safe(48)}",
        "anthropic": f"sk-ant-api03-{url_safe(93)}AA",
        "github": f"ghp_{draw(36)}",
        "gitlab": f"glpat-{url_safe(20)}",
        "slack": f"xoxb-{draw(12, string.digits)}-{draw(13, string.digits)}-{draw(24)}",
        "aws id": f"AKIA{draw(16, string.ascii_uppercase + '234567')}",
        "aws secret": base64.b64encode(rng.randbytes(30)).decode(),
        "azure": base64.b64encode(rng.randbytes(64)).decode(),
        "google": f"AIza{url_safe(35)}",
        "wandb": hexadecimal(40),
        "kaggle": hexadecimal(32),
        "databricks": f"dapi{hexadecimal(32)}",
        "pinecone": str(uuid.UUID(bytes=rng.randbytes(16))),
        "comet": draw(25),
        "roboflow": draw(20),
        "clearml": draw(30, string.ascii_uppercase + string.digits),
        "lower case": draw(32, string.ascii_lowercase + string.digits),
        "letters": draw(40, string.ascii_lowercase),
        "jwt": f"eyJhbGciOiJIUzI1NiJ9.eyJ{url_safe(40)}.{url_safe(43)}",
        "fernet": base64.urlsafe_b64encode(rng.randbytes(32)).decode(),
        "sendgrid": f"SG.{url_safe(22)}.{url_safe(43)}",
        "telegram": f"{draw(10, string.digits)}:AA{url_safe(33)}",
    }


UNNAMED = [
    *(["{}"], ["--x", "{}"], ["--x={}"], ["+a.b={}"], ["a=[first,{}]"], ["--x", '{{"a": "{}"}}']),
    *(["sh", "-c", "X={} python t.py"], ["--url", "https://hooks.example/services/T0/B0/{}"]),
    *(["--url", "https://x.example/a?code={}&n=1"], ["--url", "https://{}@x.example/1"], ["-H", "X-Thing: {}"]),
]


@pytest.mark.parametrize("form", UNNAMED, ids=" ".join)
def test_a_key_is_hidden_by_its_looks(form):
    for name, key in (item for seed in range(10) for item in made_up_keys(seed).items()):
        words = ["python", "t.py", *(word.format(key) for word in form)]
        shown = hide_command(words)
        assert not any(key[i : i + 14] in shown for i in range(len(key) - 13)), (name, key, shown)
        assert hide_command(shlex.split(shown)) == shown
        assert key not in hide_named(f"Logging in with {key}.", secrets_in({"command": shlex.join(words)}))


@pytest.mark.parametrize("weak", ["swordfish", "hunter22", "my-dog_rex", "Tr0ub4dor"])
@pytest.mark.parametrize(
    "form",
    [
        *("--password {}", "--pass {}", "--pw={}", "db.pass={}", "--roboflow-key {}", "storage.key={}", "--auth me:{}"),
        *("--slackToken {}", "env PGPASSWORD={} python", "env API_KEY_OPENAI={} python", "env SECRET_KEY_BASE={} x"),
        *("--opts DB.PASSWORD {}", "-u me:{}", "--header X-Api-Key:{}", "--header 'Authorization: Bearer {}'"),
        *("--db me:{}@db.example/runs", "--db 'host=db password={} port=1'", "--db 'Server=db;Pwd={};Port=1'"),
        *("db={{user:me,password:{}}}", """--json '{{"db": {{"password": "{}"}}, "n": 1}}'""", "api_keys=[{},b]"),
        *("sh -c 'python t.py --token {} && echo done'", """sh -c 'TOKEN="{}" python t.py'""", "secrets.wandb={}"),
        *("--url https://x.example/a?n=1&key={}", "--webhook https://x.example/{}", "--extra='--password {}'"),
        *("--use_auth_token {}", "--set db.password {}", "--token-value {}", "--wandb-login {}"),
        r"""sh -c 'python t.py --json "{{\"password\": \"{}\"}}"' """,
    ],
)
def test_a_weak_password_is_hidden_by_its_name(form, weak):
    command = f"python t.py {form.format(weak)}"
    assert weak not in hide({"command": command})["command"]
    assert weak not in hide_named(f"{shlex.split(command)}", secrets_in({"command": command}))


ORDINARY = [
    "google-bert/bert-base-uncased",
    "timm/resnet18.a1_in1k",
    "Qwen/Qwen2.5-VL-7B-Instruct",
    "mistralai/Mixtral-8x7B-v0.1",
    "laion/CLIP-ViT-bigG-14-laion2B-39B-b160k",
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/wav2vec2-xls-r-300m",
    "swinv2_base_window12to24_192to384.ms_in22k_ft_in1k",
    "ResNeXt101_32X8D_Weights.IMAGENET1K_V2",
    "Wav2Vec2ForCTC",
    "XLMRobertaForSequenceClassification",
    "torch.optim.lr_scheduler.CosineAnnealingLR",
    "Qwen2VLForConditionalGeneration",
    "nnUNetTrainerV2_3d_fullres",
    "BraTS2021_00495",
    "ILSVRC2012_img_train",
    "bs32lr1e4wd5e2ep100",
    "lr0.001_bs64_wd1e-4",
    "224x224x3",
    "lightning_logs/version_3/checkpoints/epoch=12-step=4056.ckpt",
    "ckpt/epoch=3-val_loss=0.25.ckpt",
    "~/runs/20240101T120000Z",
    "mlruns/1/0f8e1c2ab3d4465f9a7b6c5d4e3f2a1b/checkpoints/last.ckpt",
    "wandb/run-20240101_120000-x8f3k2mq/files",
    "/tmp/tmp.Xk3dQ9zK2p/train.py",
    "/data/models--gpt2/snapshots/607a30d783dfa663caf39e06633721c8d4cfcd7e/model.safetensors",
    "s3://my-bucket/imagenet/train-{000000..001281}.tar",
    "https://download.pytorch.org/models/resnet50-0676ba61.pth",
    "https://huggingface.co/gpt2/resolve/607a30d783dfa663caf39e06633721c8d4cfcd7e/config.json",
    "git@code.example:a/b.git",
    "train[:10%]",
    "data/*.jpg",
    "[64,128,256]",
    "0.9,0.999",
    "1e-4",
    "12345678901234567890",
    "cuda:0",
    "127.0.0.1:29500",
    "acc@1",
    "me@mail.example",
    "{lr:0.1,betas:[0.9,0.99]}",
    "q_proj,k_proj,v_proj",
    "${oc.env:DATA}/x",
    "^layer[0-9]+$",
    "données/été",
    "2024-01-01T12:00:00",
    "hf_transfer",
    "sk-learn-baseline",
    "rand-m9-mstd0.5-inc1",
    "entity/project/model-x8f3k2mq:v12",
    "pkg.train:build",
]
ORDINARY_PAIRS = [
    "max_tokens=512",
    "tokenizer=gpt2",
    "key_dim=64",
    "num_keys=8",
    "monitor_key=val/acc1",
    "label_key=cell_type",
    "key=state_dict",
    "first_stage_key=jpg",
    "eos_token=</s>",
    "placeholder_token=sks",
    "num_pass=2",
    "s3_key=datasets/train.parquet",
    "task_key=mnli",
    "n_secret=100",
    "monkey=patch",
    "high_pass=80",
    "password_file=/run/secrets/db",
    "pin_memory=true",
    "use_auth_token=true",
    "keypoints=17",
    "author=someone",
    "ssh_key=~/.ssh/id_ed25519",
    "user=me",
    "passes=3",
    "revision=607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "run_id=0f8e1c2ab3d4465f9a7b6c5d4e3f2a1b",
    "api_key_env=MY_KEY",
]


@pytest.mark.parametrize("pair", [f"x={value}" for value in ORDINARY] + ORDINARY_PAIRS)
def test_ordinary_arguments_are_shown(pair):
    name, _, value = pair.partition("=")
    line = f"cd src && python t.py --{name} {value} {pair}"
    for words in ([f"--{name}", value], [f"--{pair}"], [f"++model.{pair}"], ["-c", line], [json.dumps({name: value})]):
        assert hide_command(words) == shlex.join(words)
    assert hide({name: [value]}) == {name: [value]}


def test_every_timm_model_and_torch_class_is_shown():
    import timm
    import torch

    names = [*timm.list_pretrained(), *dir(torch.nn), *dir(torch.optim.lr_scheduler)]
    assert [name for name in names if hide({"model": name}) != {"model": name}] == []


def test_messages_keep_ids_and_sentences():
    for text in ("There is no run 0f8e1c2ab3d4465f9a7b6c5d4e3f2a1b.", "Missing key: fc1.weight", "KeyError: 'token'"):
        assert hide(text) == text


def test_no_float_is_taken_for_a_key():
    rng = random.Random(0)
    for number in (rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30) for _ in range(500)):
        content = {"gradient_error": number, "lr": [number], "reason": f"It is {number} off."}
        words = ["--lr", str(number), f"optimizer.lr={number}", f"run-{number}"]
        assert hide(content) == content and hide_command(words) == " ".join(words)
