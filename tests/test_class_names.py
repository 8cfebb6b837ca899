import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_class_name_has_one_meaning():
    """So that a search for a name finds one thing. A leading underscore does not make another name."""
    places = defaultdict(list)
    for file in (*ROOT.glob("trainperf/**/*.py"), *ROOT.glob("recipes/**/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert len(places) > 100
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
