"""Credentials are hidden, and nothing else is."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainperf.cli.main import main
from trainperf.records.trial import Result
from trainperf.tracking.secrets import hidden_digest, hide, hide_command, hide_config, secrets_in
from trainperf.tracking.trial_folder import Spool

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
    assert hide(config) == config and hidden_digest(config, []) is None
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
    spool = Spool.create(tmp_path, store="", experiment="", asked={}, tags={})
    result = spool.finish(Result(status="ok", metrics=figures, checkpoint="/training/last.ckpt"), secrets)
    assert (result.metrics, result.checkpoint) == (figures, "/training/last.ckpt")


def test_hidden_values_still_tell_configs_apart():
    configs = [{"recipe.args.route_token": name} for name in ("round_robin", "load_balanced", "round_robin")]
    first, second, third = (hidden_digest(config, []) for config in configs)
    assert hide(configs[0]) == hide(configs[1]) and first == third != second
