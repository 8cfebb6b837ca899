"""Adds a technique to a copy of the package, with the three edits that the docs name and no other."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TECHNIQUE = """
def mark(model):
    model.marked = True
    return lambda: delattr(model, "marked")
"""
FIELD = '    mark: bool = setting(False, boolean, "marks it", Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,)))\n'
ORDER = '    run.apply("mark", mark, model)\n'


@pytest.fixture
def with_a_new_technique():
    shutil.copytree(ROOT / "trainperf", "trainperf")
    shutil.copytree(ROOT / "conf", "trainperf/conf")

    def insert(path, before, line):
        text, count = re.subn(f"(?m)^(?={before})", line, Path(path).read_text(), count=1)
        assert count == 1
        Path(path).write_text(text)

    Path("trainperf/techniques/mark.py").write_text(TECHNIQUE)
    insert("trainperf/settings.py", "    batch_size: ", FIELD)
    insert("trainperf/techniques/order.py", "    if mesh is not None:", ORDER)
    insert("trainperf/techniques/order.py", "from trainperf.errors", "from trainperf.techniques.mark import mark\n")

    def run(script):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_command_line_and_tune_follow_from_the_field(with_a_new_technique):
    shown = with_a_new_technique("""
from trainperf.analysis import quality, space
from trainperf.records.applied import Applied
from trainperf.config.compose import Composer
from trainperf.cli.main import main

points = Composer(None, None).sweep(["mark=no,yes"], multirun=True)
assert [point.trial.settings.given() for point in points] == [{"mark": False}, {"mark": True}]
assert space.moves("mark", space.SearchState(Applied.from_stored({}), space.WorkloadProfile()), {}) == [{"mark": True}]
order = space.order(space.WorkloadProfile())
assert order.index("precision") < order.index("mark") < order.index("cache") and "mark" in quality.ARITHMETIC
main(["run", "--help"])
""")
    assert "marks it [false]" in shown


@pytest.mark.exhaustive
def test_the_trainer_applies_it_and_undoes_it(with_a_new_technique):
    with_a_new_technique(f"""
import sys
import lightning, trainperf
sys.path.append({str(ROOT / "tests")!r})
from projects import mlp

seen = []
watch = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *__: seen.append(module.marked))
trainer = trainperf.Trainer(trainperf.Settings(mark=True), max_steps=1, logger=False, callbacks=[watch])
module, *data = mlp()
trainer.fit(module, *data)
assert seen == [True] and trainer.applied["mark"] is True and not hasattr(module, "marked")
""")
