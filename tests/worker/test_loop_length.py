"""The length that is read from a loop's statements, against the steps that it then takes."""

import math
import runpy
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader
from tqdm import tqdm, trange

from trainperf.worker.loop.source import length_of, loops_around_caller


def read_and_counted(source):
    seen = []
    path = Path("loop.py").resolve()
    path.write_text(textwrap.dedent(source))
    names = {"args": SimpleNamespace(epochs=3, max_steps=20), "loader": DataLoader(range(8)), "n": 0}
    names |= {"step": lambda: seen.append(loops_around_caller(8)[0]), "tqdm": tqdm, "trange": trange}
    runpy.run_path(str(path), names)
    script_only = [[loop for loop in loops if loop.node.lineno < 10] for loops in seen[:2]]
    return length_of(*script_only, accumulation=1).steps, len(seen)


@pytest.mark.parametrize(
    "source",
    [
        "for epoch in range(1, args.epochs + 1):\n  for i, batch in enumerate(tqdm(loader)): step()",
        "def one():\n  bar = tqdm(loader)\n  for batch in bar: step()\nfor epoch in trange(args.epochs): one()",
        "for e in range(2):\n  for phase in ['train', 'val']:\n    for b in loader:\n      if phase == 'train': step()",
        "for i in range(40):\n  if i % 4 == 3: step()",
        "while n < args.max_steps:\n  step()\n  n += 1",
        "for e in range(3):\n  for i, batch in enumerate(loader):\n    step()\n    if i >= 4: break",
        "while n < 20:\n  for b in loader:\n    step()\n    n += 1\n    if args.max_steps and n == args.max_steps: break",
        "for e in range(2):\n  for a, b in zip(loader, [0] * 8): step()",
    ],
)
def test_the_length_is_read(source):
    read, counted = read_and_counted(source)
    assert read == counted


def test_none_of_the_scripts_functions_is_called():
    source = "calls = []\ndef count():\n  calls.append(0)\n  return 5\nfor i in range(count()): step()\nassert len(calls) == 1"
    assert read_and_counted(source) == (math.inf, 5)
