"""Read the length of a script's own training from the `for` and `while` statements around its optimizer step.

Only names, attributes, subscripts and arithmetic are evaluated, so none of the script's functions runs. What cannot be
read so is unknown.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import math
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

_NOT_THE_SCRIPT = (str(Path(__file__).parents[2]) + "/", sysconfig.get_path("stdlib") + "/", "<frozen")
_PURE_CALLS = {"range", "len", "int", "min", "max", "round", "ceil"}
# These give one item for each of their first argument's.
_PASSING_ON = {"enumerate", "tqdm", "track", "iter", "progress_bar", "progressbar", "log_every"}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.operator, ast.unaryop, ast.boolop)
_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.List, ast.Tuple, ast.Load, ast.cmpop, *_ARITHMETIC)
# For a comparison that ends a loop: whether the counter is on its left, and whether it has to pass the limit.
_ENDINGS = {ast.GtE: (1, 0), ast.Eq: (1, 0), ast.Gt: (1, 1), ast.LtE: (-1, 0), ast.Lt: (-1, 1)}
_OPPOSITES = {ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt, ast.NotEq: ast.Eq}


@dataclass
class LoopStatement:
    """As it is at one moment."""

    node: ast.For | ast.While
    trips: float = math.inf
    counts: bool = True  # False for a loop over data
    is_over_loader: bool = False
    position: int | None = None  # in its range
    # For each comparison that would end it: how far its counter has to go, and whether that is the loop's own variable.
    gaps: dict[ast.expr, tuple[float, bool]] = field(default_factory=dict)


@dataclass
class Length:
    """Infinite where it is unknown."""

    steps: float = math.inf
    steps_per_epoch: float = math.inf
    epochs: float = math.inf


def loops_around_caller(batches: int | None) -> tuple[list[LoopStatement], FrameType | None]:
    """The innermost first, and the frame of the outermost. `batches` is the length of the training loader."""
    loops, outermost = [], None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        for node in _loops_at(frame):
            scope = {**frame.f_globals, **frame.f_locals}
            loops.append(_read(node, scope, batches))
            outermost = frame
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(copied := frame.f_locals, dict):
                copied.clear()  # before Python 3.13, this copy would keep the step's tensors alive
        frame = frame.f_back
    # Loops within a batch, such as one over a GAN's critic, are part of the step.
    return loops[next((index for index, loop in enumerate(loops) if loop.is_over_loader), 0) :], outermost


def length_of(first: list[LoopStatement], second: list[LoopStatement], accumulation: int) -> Length:
    """From the loops in two steps that follow each other. `accumulation` is the number of batches in a step."""
    if not first or [loop.node for loop in first] != [loop.node for loop in second]:
        return Length()
    inner, later = first[0], second[0]
    stride = accumulation if inner.position is None or later.position is None else later.position - inner.position
    per_round, cap = inner.trips / max(1, stride), math.inf
    for before, after in zip(first, second, strict=True):
        for test, (gap, is_own) in before.gaps.items():
            if (rate := gap - after.gaps.get(test, (gap,))[0]) > 0:
                if is_own and before is inner:
                    per_round = min(per_round, gap / rate + 1)
                else:
                    cap = min(cap, gap / rate)
    per_round = math.ceil(per_round) if math.isfinite(per_round) else per_round
    rounds = math.prod(loop.trips for loop in first[1:])
    has_epochs = inner.is_over_loader or len(first) > 1
    return Length(min(cap, per_round * rounds), per_round if has_epochs else math.inf, rounds)


def _loops_at(frame: FrameType) -> list[ast.For | ast.While]:
    file = frame.f_code.co_filename
    if file.startswith(_NOT_THE_SCRIPT) or "-packages/" in file:
        return []
    found: list[ast.For | ast.While] = []
    for node in _statements(file):
        if node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            if isinstance(node, ast.For | ast.While):
                found.insert(0, node)
            else:
                found.clear()  # those so far are outside this frame's function
    return found


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    """Loops and functions, the outer before the inner."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While | ast.FunctionDef)]


def _read(node: ast.For | ast.While, scope: dict[str, Any], batches: int | None) -> LoopStatement:
    loop = LoopStatement(node)
    own = {name.id for name in ast.walk(node.target) if isinstance(name, ast.Name)} if type(node) is ast.For else set()
    for test, ending in _endings(node):
        with contextlib.suppress(Exception):
            *conditions, last = test.values if isinstance(test, ast.BoolOp) and type(test.op) is ast.And else [test]
            assert isinstance(last, ast.Compare) and all(_value(each, scope) for each in conditions)
            sign, beyond = _ENDINGS[ending(type(last.ops[0]))]
            left, right = (_value(side, scope) for side in (last.left, *last.comparators))
            assert isinstance(left, int) and isinstance(right, int)
            is_own = any(isinstance(name, ast.Name) and name.id in own for name in ast.walk(last))
            loop.gaps[test] = sign * (right - left) + beyond, is_own
    if isinstance(node, ast.For):
        loop.counts = False
        with contextlib.suppress(Exception):
            items = _items(node.iter, scope)
            loop.counts, loop.is_over_loader = isinstance(items, range), isinstance(items, DataLoader)
            # As in `for phase in ["train", "val"]`, of which one trains.
            names_phases = isinstance(items, list | tuple | dict) and isinstance(next(iter(items)), str)
            loop.trips = 1 if names_phases else len(items)
            loop.is_over_loader |= not loop.counts and loop.trips == batches
            loop.position = items.index(_value(node.target, scope)) if loop.counts else None
    return loop


def _endings(node: ast.For | ast.While) -> Iterator[tuple[ast.expr, Any]]:
    """The tests that end a loop, each with a function that turns its comparison into the one that ends it."""
    if isinstance(node, ast.While):
        tests = node.test.values if isinstance(node.test, ast.BoolOp) and type(node.test.op) is ast.And else [node.test]
        yield from ((test, _OPPOSITES.get) for test in tests)
    for statement in node.body:
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Break | ast.Return):
            yield statement.test, lambda same: same


def _items(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Call):
        name = _called(node)
        if name in _PASSING_ON:
            return _items(node.args[0], scope)
        if name == "trange":
            return range(*(_value(argument, scope) for argument in node.args))
        if name == "zip":
            return min((_items(argument, scope) for argument in node.args), key=len)
    items = _value(node, scope)
    is_bar = type(items).__module__.startswith("tqdm") and hasattr(items.iterable, "__len__")
    return items.iterable if is_bar else items


def _value(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name) and node.id in scope:  # also as a loop's target
        return scope[node.id]
    for part in ast.walk(node):
        if not (_called(part) in _PURE_CALLS if isinstance(part, ast.Call) else isinstance(part, _PLAIN)):
            raise ValueError("it might have an effect")
    return eval(compile(ast.Expression(node), "<loop>", "eval"), scope)


def _called(node: ast.Call) -> str:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "")
