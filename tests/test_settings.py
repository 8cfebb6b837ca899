import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trainperf import ConfigError, Settings, Unsupported
from trainperf._utils import values
from trainperf._utils.yaml_file import read_yaml
from trainperf.records.rules import check_rules, split_batch
from trainperf.records.trial import Options, Result, labels

quick = settings(max_examples=60, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("typed", "meant"), [(32, "fp32"), ("16-mixed", "fp16"), ("bf16-mixed", "bf16"), ("BF16", "bf16"), (16, "fp16")]
)
def test_lightnings_spellings(typed, meant):
    assert Settings(precision=typed).precision == meant


@pytest.mark.parametrize("bad", [{"precision": "bf61"}, {"batch_size": 0}, {"batch_size": 1.5}, {"workers": True}])
def test_bad_values_are_named(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Settings(**bad)


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().precision = "bf16"


def test_save_and_load():
    saved = Settings(precision="bf16", devices=[0, 2], micro_batch_size="auto", workers=0)
    saved.save("a/b.yaml")
    assert Settings.load("a/b.yaml") == saved
    assert "version: 1" in Path("a/b.yaml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_type_them(encoding):
    text = "# réglages\r\nprecision: BF16\r\nchannels_last: yes\r\nfused_optimizer: On\r\nbatch_size: 1e3\r\ncompile: no\r\n"
    Path("s.yaml").write_bytes(text.encode(encoding))
    assert Settings.load("s.yaml") == Settings(
        precision="bf16", channels_last=True, fused_optimizer=True, batch_size=1000
    )


@quick
@given(st.text("abéüñ\u2019€ßÉЖ語\xa0", min_size=1, max_size=8), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_text_is_read_as_it_was_written(text, encoding):
    Path("s.yaml").write_bytes(f"# {text}\nexperiment: {text}\n".encode(encoding))
    assert read_yaml(Path("s.yaml")).content == {"experiment": text}


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 2), ("utf-32", 1)])
def test_another_encoding_is_not_guessed(encoding, line):
    Path("s.yaml").write_bytes("seed: 1\nexperiment: été\n".encode(encoding))
    with pytest.raises(ConfigError, match=rf"s\.yaml, line {line}: .* Save the file as UTF-8"):
        read_yaml(Path("s.yaml"))


def test_a_file_and_its_content_are_read_alike():
    content = {
        "version": 1,
        "checkpointing": "ops",
        "preset": "low_memory",
        "batch_size": 4,
        "workers": "${batch_size}",
    }
    Path("s.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    meant = {"precision": "auto", "checkpointing": "ops", "batch_size": 4, "fused_optimizer": True, "workers": 4}
    assert Settings.of("s.yaml").given() == Settings.of(content).given() == meant


def test_a_settings_file_may_hold_interpolations_and_needs_no_hydra():
    Path("plain.yaml").write_text("workers: 1")
    Path("s.yaml").write_text("batch_size: ${oc.env:BATCH}\nmicro_batch_size: ${batch_size}\n")
    script = (
        "import os, sys; from trainperf import Settings; os.environ['BATCH'] = '8'\n"
        "assert Settings.load('plain.yaml').workers == 1 and 'omegaconf' not in sys.modules\n"
        "assert Settings.load('s.yaml').micro_batch_size == 8 and 'hydra' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("precision: bf16\nchanels_last: true\n", "line 2: Unknown key chanels_last. Did you mean channels_last"),
        ("\n\nprecision: bf61\n", "line 3: .*Did you mean bf16"),
        ("workers: 1\nworkers: 2\n", "line 2: workers is already set on line 1"),
        ("workers: 1\n\tcache: ram\n", "line 2: not valid YAML"),
        ("precision=bf16\n", "line 1: expected lines such as"),
        ("cache: 'ram\nworkers: 1\n\n", "line 1: not valid YAML"),
        ("workers: 1\ncache: ram\x1a", "line 2: a control character"),
        ("\nworkers: 2024-13-01", "line 2: not valid YAML"),
        ("\nworkers: ${nothing}", "line 2: Cannot resolve workers"),
        ("cache: ram\nworkers:\xa01\n", "line 2: .* no-break space"),
        ("recipe:\n\xa0\xa0lr: 1\n", "line 2: .* no-break space"),
        ("version: 2\n", "Upgrade trainperf"),
        ("a: " + "[" * 5000, "over the limit"),
        ("a: &a [*a]", "over the limit"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)), "over the limit"),
        ("#" * 2_000_000, "over the limit"),
    ],
    ids=range(16),
)
def test_bad_files_name_the_line(text, message):
    Path("s.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Settings.load("s.yaml")


@quick
@given(st.integers(1, 4096), st.sampled_from(["", " "]), st.sampled_from([str.upper, str.lower, str]))
def test_sizes(amount, gap, case):
    assert values.byte_size(case(f"{amount}{gap}GB")) == amount * 10**9
    assert values.byte_size(case(f"{amount}{gap}MiB")) == amount * 2**20


@quick
@given(st.text(max_size=12) | st.floats() | st.integers())
def test_parsers_raise_only_their_own_error(value):
    for key, parse in (values.parsers(Settings) | values.parsers(Options)).items():
        try:
            canonical = values.parse_value(key, value, parse)
        except ConfigError:
            continue
        assert key == "memory_budget" or values.parse_value(key, canonical, parse) == canonical


def test_a_bare_small_budget_is_ambiguous():
    with pytest.raises(ConfigError, match="with a unit"):
        Options(memory_budget=16)
    assert Options(**vars(Options(memory_budget="100kB"))).memory_budget == 100_000


@quick
@given(st.integers(1, 300), st.integers(1, 64), st.integers(1, 8))
def test_a_split_is_exact_or_its_advice_works(batch, micro, ranks):
    try:
        split = split_batch(batch, micro, ranks)
    except Unsupported as error:
        for advice in str(error).partition("Try ")[2].rstrip(".").split(" or "):
            key, number = advice.split("=")
            split_batch(*((int(number), micro) if key == "batch_size" else (batch, int(number))), ranks)
    else:
        assert split.accumulate * micro * ranks == batch


@pytest.mark.parametrize(
    ("chosen", "ranks", "message"),
    [
        ({"batch_size": 100, "micro_batch_size": 32}, 2, "Try micro_batch_size=25 or batch_size=128"),
        ({"tensor_parallel": 2}, 3, "does not divide"),
        ({"tensor_parallel": 2}, 4, "strategy=fsdp"),
        ({"precision": "int8"}, 1, "inference only"),
        ({"strategy": "fsdp", "compile": "reduce-overhead"}, 2, "CUDA graphs"),
    ],
)
def test_rules(chosen, ranks, message):
    with pytest.raises(Unsupported, match=message):
        check_rules(Settings(**chosen), ranks)


def test_labels_name_only_what_differs():
    configs = [{"recipe": "vit", "recipe.depth": 6, "workers": 0}, {"recipe": "resnet", "workers": 0}]
    assert labels(configs) == ["recipe=vit", "recipe=resnet"]


def test_a_version_1_result_opens():
    stored = {"schema": 1, "status": "ok", "metric": "val/accuracy", "metrics": {"val/accuracy": 0.5}, "later": 1}
    assert Result.from_json(stored).quality == 0.5


def test_the_reference_lists_every_key():
    reference = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert [key for key in values.parsers(Settings) | values.parsers(Options) if f"`{key}`" not in reference] == []


def test_a_damaged_byte_in_a_value_is_never_read_as_something_else():
    Path("own.yaml").write_bytes(b"\xef\xbb\xbf# caf\xc3\xa9\nexperiment: caf\xe9\n")
    with pytest.raises(ConfigError, match="line 2"):
        read_yaml(Path("own.yaml"))


def test_a_mistyped_setting_is_named_in_python_too():
    with pytest.raises(ConfigError, match=r"Unknown setting chanels_last\. Did you mean channels_last"):
        Settings(chanels_last=True)
