"""Decide from the source of the calling code whether it could tell a stand-in from the real value.

A stand-in is safe where the result of a call is only named, put in tuples, lists and dicts, returned, or handed to a
transform that we intercept, and where no `try` could catch an error that is postponed with it. Any other use, in any
branch, and any code whose source is not at hand, gets the real value.
"""

import ast
import functools
import itertools
import linecache
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

# Where a value lies within tuples, lists and dicts: the keys from the outside in. None is any position.
Path = tuple[Any, ...]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "override", "wraps"}
_SEES_LOCALS = {"locals", "vars", "eval", "exec"}
_CONVERT = ".convert"


@dataclass
class Flow:
    """Where a value goes."""

    returned: set[Path] = field(default_factory=set)
    receivers: set[Any] = field(default_factory=set)  # the names of what is called with it, and `_CONVERT`


class CallSites:
    """Answers for the calls below `root`, the frame that reads a batch. `transforms` names what is intercepted.

    `memoized` is the code whose results an `lru_cache` keeps, which has no frame of its own.
    """

    def __init__(self, root: FrameType | None, transforms: set[Any], memoized: Collection[Any] = ()) -> None:
        self.root, self._accepted, self._memoized = root, {*transforms, _CONVERT}, memoized
        self._known: dict[tuple[int, ...], set[Any] | None] = {}

    def only_returns(self, frame: FrameType) -> bool:
        """Whether the result of the call that this frame is making does nothing but become part of the sample."""
        receivers = self._receivers(frame)
        return receivers is not None and not receivers

    def only_transforms(self, frame: FrameType) -> bool:
        """Whether that result is an image for a transform, and is at most converted to another mode on its way."""
        receivers = self._receivers(frame)
        return receivers is not None and receivers <= self._accepted

    def _receivers(self, first: FrameType) -> set[Any] | None:
        frame, root = first.f_back, self.root
        if root is None:
            return None
        sites: tuple[int, ...] = id(first.f_code), first.f_lasti
        while frame is not root:
            if frame is None:
                return None
            sites += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        try:
            return self._known[sites]
        except KeyError:
            return self._known.setdefault(sites, self._follow_callers(first))

    def _follow_callers(self, frame: Any) -> set[Any] | None:
        paths: frozenset[Path] = frozenset([()])
        receivers: set[Any] = set()
        while frame is not self.root:
            flow = _flow_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti, paths)
            if flow is None or (flow.returned and frame.f_code in self._memoized):
                return None
            paths, receivers, frame = frozenset(flow.returned), receivers | flow.receivers, frame.f_back
        return receivers


def function_source(code: CodeType) -> ast.FunctionDef | None:
    """The definition of a function, if the file still holds the code that runs."""
    source = _parse(code.co_filename)
    if source is None or code not in source.codes:
        return None
    functions = (node for node in source.parents if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    return next((node for node in functions if node.lineno == code.co_firstlineno), None)


@dataclass
class _SourceFile:
    codes: set[CodeType]
    parents: dict[ast.AST, ast.AST]


@functools.lru_cache(64)
def _parse(filename: str) -> _SourceFile | None:
    linecache.checkcache(filename)
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
        module = compile(tree, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return None
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    return _SourceFile(set(_code_objects(module)), parents)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


class _Observable(Exception):
    """The code does something with the value that a stand-in may not survive."""


@functools.lru_cache(1024)
def _flow_at(code: CodeType, filename: str, offset: int, paths: frozenset[Path]) -> Flow | None:
    """The flow of the values at these paths in the result of the instruction at `offset`. None if it may be seen."""
    source = _parse(filename)
    if source is None or code not in source.codes or _SEES_LOCALS & set(code.co_names):
        return None
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    for node in source.parents:
        if isinstance(node, ast.Call | ast.Subscript | ast.ListComp) and _end(node) == (end_line, end_column):
            # The position of a method call that spans lines begins at the method's name.
            if _start(node) != (line, column) and (line or 0) <= node.lineno:
                return None
            try:
                return _FlowTracer(code, source.parents, node).trace(paths)
            except _Observable:
                return None
    return None


class _FlowTracer:
    def __init__(self, code: CodeType, parents: dict[ast.AST, ast.AST], call: ast.expr) -> None:
        self.code, self.parents, self.call, self.flow = code, parents, call, Flow()
        self.function: Any = next((node for node in self._ancestors(call) if isinstance(node, _FUNCTIONS)), None)
        self._followed: set[tuple[ast.AST, Path]] = set()

    def trace(self, paths: frozenset[Path]) -> Flow:
        if self.function is None:
            raise _Observable
        # A decorator that is written in C, as `lru_cache` is, may keep the result without a frame of its own.
        if any(_name(getattr(d, "func", d)) not in _PLAIN_DECORATORS for d in self._decorators()):
            raise _Observable
        repeats = self._is_in_loop(self.call)
        for node in ast.walk(self.function):
            if _may_catch(node) and (_end(node) > _start(self.call) or (repeats and self._is_in_loop(node))):
                raise _Observable
        for path in paths:
            self._follow(self.call, path)
        return self.flow

    def _follow(self, node: Any, path: Path) -> None:
        """The value is at `path` in what the node evaluates to."""
        if (node, path) in self._followed:
            return
        if len(path) > 8:  # it is wrapped again in each turn of a loop
            raise _Observable
        self._followed.add((node, path))
        match parent := self.parents[node]:
            case ast.Return() | ast.Lambda() if parent is self.function or isinstance(parent, ast.Return):
                self.flow.returned.add(path)
            case ast.Expr():
                pass
            case ast.ListComp() if self.code.co_name == "<listcomp>":  # a function of its own before Python 3.12
                self.flow.returned.add((None, *path))
            case ast.ListComp():
                self._follow(parent, (None, *path))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                is_shifted = any(isinstance(item, ast.Starred) for item in items)
                self._follow(parent, (None if is_shifted else items.index(node), *path))
            case ast.Dict(keys=keys, values=values) if node in values:
                key = keys[values.index(node)]
                if key is None and path:  # `{**sample}`
                    self._follow(parent, path)
                elif isinstance(key, ast.Constant):
                    self._follow(parent, (key.value, *path))
                else:
                    raise _Observable
            case ast.Starred() if path and isinstance(self.parents[parent], ast.Tuple | ast.List):
                self._follow(self.parents[parent], (None, *path[1:]))
            case ast.BinOp(op=ast.Add(), right=ast.Tuple() | ast.List()) if path:
                self._follow(parent, (None, *path[1:]))
            case ast.keyword(arg=str(key)) if _is_call_of(self.parents[parent], "dict"):
                self._follow(self.parents[parent], (key, *path))
            case ast.Subscript(slice=ast.Constant(), ctx=ast.Store()) if path:  # something else is put in its container
                if isinstance(self.parents[parent], ast.AugAssign):
                    raise _Observable
            case ast.Attribute(attr="append" | "extend" | "update") if path and self._is_called(parent):
                pass
            case ast.Call(func=ast.Attribute(attr="append", value=container), args=[argument]) if node is argument:
                self._put_in(container, (None, *path), parent)
            case ast.IfExp(test=test) if node is not test:
                self._follow(parent, path)
            case ast.Subscript(value=value, slice=ast.Constant(value=key), ctx=ast.Load()) if node is value and path:
                if path[0] in (None, key):
                    self._follow(parent, path[1:])
            case ast.Assign(targets=targets):
                for target in targets:
                    self._assign(target, path, parent)
            case ast.AnnAssign(target=target):
                self._assign(target, path, parent)
            case ast.withitem(optional_vars=ast.Name() as target) if not path:  # `with Image.open(path) as image`
                self.flow.receivers.add(_CONVERT)
                self._assign(target, path, node)
            case ast.Call(func=callee, args=[argument], keywords=[]) if node is argument and not path:
                self.flow.receivers.add(_name(callee))
            case ast.Attribute(attr="convert") if not path and self._is_called(parent):
                self.flow.receivers.add(_CONVERT)
                self._follow(self.parents[parent], path)
            case _:
                raise _Observable

    def _assign(self, target: ast.expr, path: Path, statement: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List) and path:
            if any(isinstance(item, ast.Starred) for item in target.elts):
                raise _Observable
            for position, item in enumerate(target.elts):
                if path[0] in (None, position):
                    self._assign(item, path[1:], statement)
            return
        if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
            self._put_in(target.value, (target.slice.value, *path), statement)
            return
        uses = self._uses(target)
        after = (0, 0) if self._is_in_loop(statement) else _end(statement)
        for use in uses:
            if _start(use) >= after:
                if isinstance(use.ctx, ast.Load):
                    self._follow(use, path)
                elif isinstance(self.parents[use], ast.AugAssign):
                    raise _Observable

    def _put_in(self, container: Any, path: Path, statement: ast.AST) -> None:
        """Only into a list or dict that this function has made. An earlier use may have given it another name."""
        uses, after = self._uses(container), (0, 0) if self._is_in_loop(statement) else _end(statement)
        if any(isinstance(node, ast.arg) and node.arg == container.id for node in ast.walk(self.function)):
            raise _Observable
        for use in uses:
            parent = self.parents[use]
            if not isinstance(use.ctx, ast.Load):
                if not _makes_container(parent):
                    raise _Observable
            elif _start(use) >= after or not isinstance(parent, ast.Subscript):
                self._follow(use, path)

    def _uses(self, name: ast.expr) -> list[ast.Name]:
        """Of a variable that only this function can see."""
        if not isinstance(name, ast.Name) or name.id not in self.code.co_varnames or name.id in self.code.co_cellvars:
            raise _Observable
        return [use for use in ast.walk(self.function) if isinstance(use, ast.Name) and use.id == name.id]

    def _is_called(self, node: ast.AST) -> bool:
        return getattr(self.parents[node], "func", None) is node

    def _decorators(self) -> list[ast.expr]:
        return getattr(self.function, "decorator_list", [])

    def _is_in_loop(self, node: ast.AST) -> bool:
        within = itertools.takewhile(lambda ancestor: ancestor is not self.function, self._ancestors(node))
        return any(isinstance(ancestor, ast.For | ast.While) for ancestor in within)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node


def _makes_container(statement: ast.AST) -> bool:
    """Whether it gives one name to a new list or dict."""
    match statement:
        case ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(target=ast.Name(), value=value):
            return isinstance(value, ast.Dict | ast.List | ast.ListComp) or _is_call_of(value, "dict", "list")
    return False


def _is_call_of(node: Any, *builtins: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in builtins


def _may_catch(node: ast.AST) -> bool:
    """Any context manager may, but for an open file or image."""
    if isinstance(node, ast.With):
        return any(_name(getattr(item.context_expr, "func", None)) != "open" for item in node.items)
    return isinstance(node, ast.Try | ast.TryStar)


def _name(node: Any) -> Any:
    """The last name or key in an expression such as `self.transform` or `self.transforms["train"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=key)):
            return key
    return None


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset
