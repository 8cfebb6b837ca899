import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import command, start

import trainperf

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_examples_for_your_own_code(monkeypatch, capsys):
    project, *examples = blocks("your-code.md", "python")
    Path("train.py").write_text(project)
    monkeypatch.syspath_prepend(Path.cwd())
    for example in examples:
        exec(example, {})
    sys.modules.pop("train")
    assert "'checkpointing': 'full'" in capsys.readouterr().out
    (line,) = blocks("your-code.md", "sh")
    status, text, content = command(*shlex.split(line)[1:])
    assert status == 0 and [trial["metric"] for trial in content["trials"]] == ["val/accuracy"] * 2, text


def test_the_layout_example_prints_what_it_says(capsys):
    (example,) = blocks("diagnose.md", "python")
    exec(example, {})
    printed = capsys.readouterr().out
    assert all(strides in printed for strides in re.findall(r"strides \(.*?\)", example)) and "NHWC" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", trainperf.__all__)
def test_the_api_page_has_each_public_name_with_its_parameters(name):
    shown = re.search(rf"`{name}(?:\((.*?)\))?`", (ROOT / "docs/api.md").read_text())
    assert shown
    if shown[1] and name != "Settings":
        real = inspect.signature(getattr(trainperf, name)).parameters.values()
        named = [parameter.name for parameter in real if not str(parameter).startswith("*")]
        assert [word for word in shown[1].split(", ") if not word.startswith("*")] == named


@pytest.mark.exhaustive
def test_the_tutorials_script_has_the_bottleneck_that_it_shows():
    (script,) = blocks("tutorial.md", "python")
    Path("train.py").write_text(script)
    process = start("diagnose", "--", sys.executable, "train.py")
    text = process.communicate(timeout=900)[0]
    assert "Bottleneck: input" in text and not Path("lightning_logs").exists(), text
