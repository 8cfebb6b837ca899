"""A config that is huge, deep or multiplies itself is refused in one line, however it comes in."""

from pathlib import Path

import pytest

from trainperf import ConfigError, Settings
from trainperf._utils import config_limits
from trainperf.cli.main import main
from trainperf.config.compose import Composer


def doubling(first, step, count=18, user="threads: ${a18}"):
    lines = (f"a{i + 1}: {step.replace('X', f'a{i}')}" for i in range(count))
    return "\n".join([user, f"a0: {first}", *lines, ""])


ALIASES = "{a0: &a0 [1, 1], " + ", ".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(40)) + "}"
FILES = {
    "text": (doubling("x" * 1000, "${X}${X}"), "100,000 characters"),
    "empty text": (doubling("''", "${X}${X}"), "interpolations in a config"),
    "lists": (doubling("[]", "['${X}', '${X}']"), "interpolations in a config"),
    "dicts": (doubling("{}", "{p: '${X}', q: '${X}'}"), "interpolations in a config"),
    "copies": (doubling(str([1] * 1000), str(["${X}"] * 100), 1, "threads: ${a1}"), "100,000 characters"),
    "select": (doubling("x", "${oc.select:X}${oc.select:X}"), "interpolations in a config"),
    "decode": (doubling("x", "${oc.decode:${X}${X}}", 9, "threads: " + "${a9}" * 99), "interpolations in a config"),
    "chain": (doubling(1, "${X}", 100, "threads: ${a100}"), "20 interpolations that lead"),
    "nested lists": (doubling(1, "['${X}']", 30, "threads: ${a30}"), "20 levels"),
    "endless list": ("threads: ['${workers}']\nworkers: ['${threads}']", "over the limit"),
    "nested": ("threads: " + "${" * 2000 + "workers" + "}" * 2000, "20 levels"),
    "nested argument": ("threads: ${oc.select:a," + "[" * 2000 + "]" * 2000 + "}", "20 levels"),
    "created aliases": (f"threads: >-\n  ${{oc.create:'{ALIASES}'}}", "20,000 values"),
    "aliased text": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]", "1,000,000 characters"),
    "deep aliases": ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "20 levels"),
    "much to parse": ("".join(f"a{i}: '{'${oc.select:a,[1]}' * 1000}'\n" for i in range(9)), "100,000 characters"),
    "number": ("threads: 0x" + "f" * 5000, "100 digits"),
    "base 60": ("threads: 1" + ":59" * 5000, "100 digits"),
}


@pytest.fixture(autouse=True)
def fewer_interpolations(monkeypatch):
    monkeypatch.setattr(config_limits, "MAX_INTERPOLATIONS", 300)


def refusal(capsys, *words):
    assert main(list(words)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "over the limit of" in line and len(line) < 300
    return line


@pytest.mark.parametrize("name", FILES)
def test_a_file(name, capsys):
    text, limit = FILES[name]
    Path("s.yaml").write_text(text)
    for line in ("exec s.yaml -- false", "run -cn s.yaml --cfg job --resolve"):
        assert limit in (said := refusal(capsys, *line.split())) and "s.yaml" in said
    with pytest.raises(ConfigError, match=limit):
        Settings.of("s.yaml")


@pytest.mark.parametrize(
    ("user", "words"),
    [
        ("experiment: ${a18}", "tune"),
        ("recipe: {trainer: {a: '${a18}'}}", "run"),
        ("recipe: {trainer: '${a18}'}", "run +recipe.trainer.a=1"),
        ("hydra: {mode: '${a18}'}", "run"),
        ("hydra: {searchpath: ['${a18}']}", "run"),
        ("hydra: {job: {env_set: {A: '${a18}'}}}\nb: ${a18}${b}", "run"),
        ("hydra: {sweeper: {params: {seed: '${a18}'}}}", "run"),
        ("hydra: {run: {dir: '${a18}'}}\nb: ${a18}${b}", "run --cfg hydra --resolve"),
        ("hydra: {sweep: {dir: '${a18}'}}\nb: ${a18}${b}", "run hydra/launcher=submitit_local"),
    ],
)
def test_any_key(user, words, capsys):
    user = user.replace("b: ${a18}${b}", r"experiment: ${oc.select:seed,'\${a18}'}")  # so that a18 counts as used
    Path("s.yaml").write_text(doubling("x" * 9000, "${X}${X}", user=user))
    refusal(capsys, *words.split(), "-cn", "s.yaml")


@pytest.mark.parametrize(
    "words",
    [
        ["threads=" + "${" * 2000 + "workers" + "}" * 2000],
        ["workers=${oc.select:a,'" + "x" * 50_000 + "'}", "threads=${workers}${workers}"],
        ["threads=${oc.decode:${oc.env:DEEP}}"],
    ],
    ids=range(3),
)
def test_overrides(words, capsys, monkeypatch):
    monkeypatch.setenv("DEEP", "[" * 2000 + "]" * 2000)
    refusal(capsys, "run", *words)
    refusal(capsys, "exec", *words, "--", "false")


@pytest.mark.parametrize("word", ["devices=" + "[" * 2000, "seed=" + "int(" * 2000, "+" + "a." * 2000 + "a=1"], ids=len)
def test_a_deep_override(word, capsys):
    assert "20 levels" in refusal(capsys, "run", word)


def test_defaults_lists_that_multiply(capsys):
    for i in range(40):
        Path(f"c{i}.yaml").write_text(f"defaults: [c{i + 1}, c{i + 1}]" if i < 39 else "seed: 1")
    assert "200 configs" in refusal(capsys, "run", "-cn", "c0")
    Path("c39.yaml").write_text(f"devices: {[0] * 1500}")
    assert "20,000 values" in refusal(capsys, "run", "-cn", "c35")


def test_a_file_on_hydras_search_path(capsys):
    Path("more/preset").mkdir(parents=True)
    Path("more/preset/big.yaml").write_text(ALIASES)
    assert "big.yaml, line 1" in refusal(capsys, "run", f"hydra.searchpath=[file://{Path.cwd()}/more]", "preset=big")


def test_each_trial_has_the_whole_limit():
    Path("s.yaml").write_text(doubling("x", "${X}${X}", 5, "experiment: ${a5}"))
    jobs = Composer(None, "s.yaml").sweep(["seed=1,2,3"], multirun=True)
    assert [job.trial.options.experiment for job in jobs] == ["x" * 32] * 3
