"""Find out whether a module ignores its padding and treats each sample apart, by calling it on a few samples."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.intercept import as_written
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.replay_state import ReplaySnapshot
from trainperf._utils.rng import preserve_rng
from trainperf._utils.snapshot import Snapshot
from trainperf._utils.source import is_library
from trainperf._utils.tree import tensors_in, tree_map
from trainperf.errors import describe_error
from trainperf.measure.sketch import Sketches, relative_error, sketch
from trainperf.techniques.trim_padding.calls import CutPlan, PaddedCall, join
from trainperf.techniques.trim_padding.groups import LengthGroup, by_length, tight_group
from trainperf.techniques.trim_padding.masks import CONSTANTS, Arguments, Dims, Padding, Path, leaves
from trainperf.techniques.trim_padding.packed import Packed

_SAMPLES, _MANY_SAMPLES, _ROWS_OF_A_GROUP = 2, 32, 4
_HALVES = (torch.bfloat16, torch.float16)
# Relative errors. A GPU picks its kernels by size, and may use TF32. Gradients of 16-bit weights are rounded.
_TOLERANCE, _ON_GPU, _ROUNDED = 1e-4, 3e-3, 2e-2


class CheckedPlan(NamedTuple):
    plan: CutPlan
    dims: dict[Path, Dims]  # of the output's tensors
    # By sequence, the lengths that were tried. Past some length a module may work otherwise, as BigBird does.
    shortest: list[int]
    longest: list[int]

    def covers_groups(self, groups: list[LengthGroup]) -> bool:
        windows = (each for group in groups for each in zip(group.windows, self.shortest, strict=True))
        return all(end - start >= shortest for (start, end), shortest in windows)

    def covers_batch(self, padding: Padding) -> bool:
        return all(length <= longest for length, longest in zip(padding.lengths, self.longest, strict=True))

    def with_lengths_of(self, other: "CheckedPlan | None") -> "CheckedPlan":
        if not other or other.plan != self.plan:
            return self
        shortest, longest = map(min, self.shortest, other.shortest), map(max, self.longest, other.longest)
        return self._replace(shortest=list(shortest), longest=list(longest))


class DependsOnPadding(Exception):
    """Says how the module behaves without its padding."""


class HasSideEffects(DependsOnPadding):
    """Running it once for each group would repeat them."""


@dataclasses.dataclass
class PaddingExperiment:
    """It leaves no trace, and runs in float32 without dropout, so that neither rounding nor chance hides anything."""

    module: nn.Module
    call: PaddedCall
    capture_logs: Callable[[dict[str, Any]], contextlib.AbstractContextManager[Any]]
    with_gradients: bool  # they show what a weight that is still zero will come to read
    with_all_padding: bool  # a little shows as much, unless the length itself matters

    def first_exact(self, plans: list[CutPlan]) -> CheckedPlan:
        """Raises DependsOnPadding if none is."""
        rows, randomness = self._shortest_rows(), _InFloat32()
        verdict = self._first_exact(rows, plans, randomness)
        if self._is_library or self.with_all_padding:
            return verdict
        # A branch that is taken by chance, as after `if torch.rand(1) < 0.1`, shows at one of the extremes.
        for chance in (0.001, 0.999) if randomness.drew_one_number else ():
            self._first_exact(rows, [verdict.plan], _InFloat32(chance))
        # And the project's own code may treat a few samples otherwise.
        if len(many := by_length(self.call.padding)[:_MANY_SAMPLES]) > len(rows):
            dataclasses.replace(self, with_gradients=False)._first_exact(many, [verdict.plan], _InFloat32())
        return verdict

    @functools.cached_property
    def _is_library(self) -> bool:
        return all(is_library(type(layer).__module__) for layer in self.module.modules())

    def _first_exact(self, rows: list[int], plans: list[CutPlan], randomness: DisableRandomness) -> CheckedPlan:
        (few, to_cut), problems = self._calls_on(rows), []
        with self._isolated(randomness) as run:
            whole = run(few.arguments.node)
            for plan in plans:
                try:
                    return self._compare(few, whole, to_cut, plan, run)
                except HasSideEffects:
                    raise
                except DependsOnPadding as problem:
                    problems.append(str(problem))
        raise DependsOnPadding(problems[0])

    def _shortest_rows(self) -> list[int]:
        """By each mask, so that every sequence has something to cut."""
        padding = self.call.padding
        lengths = [[end - start for start, end in mask.spans] for mask in padding.masks]
        starts = [[start for start, _ in spans] for spans in padding.spans] * padding.is_on_the_left
        rows = dict.fromkeys([each.index(min(each)) for each in lengths] + [each.index(max(each)) for each in starts])
        count = len(rows) if self.with_all_padding else max(len(rows), _SAMPLES + self.with_gradients)
        return list(rows | dict.fromkeys(by_length(padding)))[:count]

    def _calls_on(self, rows: list[int]) -> tuple[PaddedCall, PaddedCall]:
        """One to run whole and one to cut. A lazy argument's padding is random in the first, and zero in the second."""
        padding, lengths = self.call.padding, self.call.padding.lengths
        if not self.with_all_padding:  # unequal, so that an output's shape tells its sequence
            windows = enumerate(tight_group(padding, rows).windows)
            lengths = [min(lengths[sequence], 2 * end + 8 + sequence) for sequence, (_, end) in windows]
        spans = [[each[row] for row in rows] for each in padding.spans]
        smaller = dataclasses.replace(padding, samples=len(rows), lengths=lengths, spans=spans)

        def call(fill: Callable[[Packed], torch.Tensor]) -> PaddedCall:
            arguments = self.call.cut(LengthGroup(rows, [(0, length) for length in lengths]), CutPlan(False), fill)
            return self.call._replace(
                arguments=Arguments(tree_map(arguments, torch.Tensor, _detached)), padding=smaller
            )

        return call(lambda known: known.filled(_noise(known.shape, known.rows))), call(Packed.filled)

    @contextlib.contextmanager
    def _isolated(self, randomness: DisableRandomness) -> Iterator[Callable[[Any], Any]]:
        """Gives the function that calls the module."""
        device, logged = self.call.device, dict[str, Any]()

        def run(arguments: Any) -> Any:
            versions = list(map(torch_internals.version_of, tensors_in(arguments)))
            try:
                with preserve_rng(device) as random_state, watching():
                    output = self.call.forward(arguments)
                    drawn = set(random_state.changed()) - {"torch", device.type}
            except DependsOnPadding:
                raise
            except Exception as error:
                raise DependsOnPadding(f"on part of the batch it fails with {describe_error(error)}") from None
            finally:
                changes = [*before.changes(), *logged]
                before.restore()
            if changes:
                raise HasSideEffects(f"a call changes {changes[0]}")
            if drawn and not self._is_library:
                raise HasSideEffects(f"it draws from the generator of {min(drawn)}")
            if versions != list(map(torch_internals.version_of, tensors_in(arguments))):
                raise HasSideEffects("it changes its arguments")
            return output

        with contextlib.ExitStack() as stack:
            stack.enter_context(as_written())
            stack.enter_context(self.capture_logs(logged))
            before = Snapshot(self.module) if self._is_library else _ProjectSnapshot(self.module, [])
            watching = getattr(before, "watching", contextlib.nullcontext)
            if torch_internals.dynamo_counters():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            stack.enter_context(torch.autocast(device.type, enabled=False))
            stack.enter_context(randomness)
            yield run

    def _compare(
        self, few: PaddedCall, whole: Any, to_cut: PaddedCall, plan: CutPlan, run: Callable[[Any], Any]
    ) -> CheckedPlan:
        padding, rows = few.padding.with_starts(plan.margin), list(range(few.padding.samples))
        size = len(rows) if not plan.splits else 1 if len(rows) <= 2 * _ROWS_OF_A_GROUP else _ROWS_OF_A_GROUP
        groups = [tight_group(padding, rows[start : start + size]) for start in range(0, len(rows), size)]
        call = to_cut._replace(padding=padding)
        outputs = [run(call.cut(group, plan)) for group in groups]
        reference, dims = leaves(whole), _output_dims(whole, outputs, groups, padding)
        pairs = []
        for path, found in join(outputs, groups, padding, dims).items():
            right = found.rows_of(reference[path]) if isinstance(found, Packed) else reference[path]
            found = found.rows if isinstance(found, Packed) else found
            if not _error(found, right) <= self._tolerance(False):
                raise DependsOnPadding(f"without the padding, {_describe(path)} changes")
            pairs.append((found, right))
        if pairs := [pair for pair in pairs if pair[1].requires_grad]:
            self._compare_gradients(pairs, call, few)
        lengths = [[end - start for start, end in group.windows] for group in groups]
        return CheckedPlan(plan, dims, list(map(min, zip(*lengths, strict=True))), padding.lengths)

    def _compare_gradients(
        self, pairs: list[tuple[torch.Tensor, torch.Tensor]], cut: PaddedCall, whole: PaddedCall
    ) -> None:
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]

        def gradients(outputs: tuple[torch.Tensor, ...], call: PaddedCall) -> Sketches:
            inputs = [*weights, *(tensor for tensor in call.arguments.tensors.values() if tensor.requires_grad)]
            total = sum((output * _noise(output.shape, output)).sum() for output in outputs)
            found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
            return {str(at): sketch(_finite(each.to_dense())) for at, each in enumerate(found) if each is not None}

        try:
            found, right = map(gradients, zip(*pairs, strict=True), (cut, whole))
        except RuntimeError as error:
            if "use_reentrant" not in str(error):  # such a checkpoint cannot give gradients without storing them
                raise DependsOnPadding(f"on part of the batch it fails with {describe_error(error)}") from None
            if torch.distributed.is_initialized():  # DDP would get each gradient once for each group
                raise HasSideEffects("it uses checkpoints with use_reentrant=True") from None
            return
        if not (error_found := relative_error(found, right)) <= self._tolerance(True):
            raise DependsOnPadding(f"without the padding, its gradients change by {error_found:.2g} of their size")

    def _tolerance(self, of_gradients: bool) -> float:
        if of_gradients and any(weight.dtype in _HALVES for weight in self.module.parameters()):
            return _ROUNDED
        return _TOLERANCE if self.call.device.type == "cpu" else _ON_GPU


def _output_dims(whole: Any, outputs: list[Any], groups: list[LengthGroup], padding: Padding) -> dict[Path, Dims]:
    parts, dims = [leaves(output) for output in outputs], {}
    if any(part.keys() != leaves(whole).keys() for part in parts):
        raise DependsOnPadding("on part of the batch it returns other outputs")
    for path, leaf in leaves(whole).items():
        members = [part[path] for part in parts]
        if not isinstance(leaf, torch.Tensor):
            # A number, such as an accuracy, may be the same in the groups by chance.
            is_constant = leaf is None or (len(groups) == 1 and isinstance(leaf, CONSTANTS) and [leaf] == members)
            if not is_constant and not (is_library(type(leaf).__module__) and hasattr(leaf, "__dict__")):
                raise DependsOnPadding(f"{_describe(path)} cannot be put together from parts of the batch")
            continue
        shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in members]
        fitting = (each for each, right in _layouts(leaf.shape, groups, padding) if shapes == right)
        if not (found := next(fitting, None)):
            raise DependsOnPadding(f"{_describe(path)} cannot be put together from parts of the batch")
        dims[path] = found
    return dims


def _layouts(
    shape: torch.Size, groups: list[LengthGroup], padding: Padding
) -> Iterator[tuple[Dims, list[tuple[int, ...]]]]:
    """What an output of this shape may be, and the shapes that the groups would then give."""
    for (sequence, length), dim in itertools.product(enumerate(padding.lengths), (0, 1)):
        if len(shape) in (2, 3) and (shape[dim], shape[1 - dim]) == (padding.samples, length):
            sizes = [(len(rows), windows[sequence][1] - windows[sequence][0]) for rows, windows in groups]
            yield Dims(dim, ((1 - dim, sequence),)), [(*(size[::-1] if dim else size), *shape[2:]) for size in sizes]
    if len(groups) == 1 and len(groups[0].rows) > 1:
        yield Dims(None, ()), [tuple(shape)]
    for dim in (dim for dim, size in enumerate(shape) if size == padding.samples):
        yield Dims(dim, ()), [(*shape[:dim], len(group.rows), *shape[dim + 1 :]) for group in groups]
    if len(groups) == 1:
        yield Dims(None, ()), [tuple(shape)]


def _describe(path: Path) -> str:
    return " ".join(["its output", *map(str, path)])


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().to(torch.float32 if tensor.dtype in _HALVES else tensor.dtype, copy=True)
    return copy.requires_grad_(tensor.requires_grad)


def _noise(shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    with torch_internals.without_dispatch_modes():
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().nan_to_num(0, 0, 0)


def _error(found: torch.Tensor, right: torch.Tensor) -> float:
    """A huge number, as a mask leaves in scores, must not hide the differences of the others."""
    first, second = (_finite(each).clamp(-1e4, 1e4).double() for each in (found, right))
    return float((first - second).norm() / (second[second.abs() < 1e4].norm() or 1))


class _ProjectSnapshot(ReplaySnapshot):
    def changes(self) -> dict[str, Any]:
        """Also of the globals and closures that the module's code names."""
        is_changed = any(any(entry.changes()) for entry in self._outside)
        is_changed |= any(slot.get() is not value for slot, value in self._slots)
        return super().changes() | ({"a variable outside the module": None} if is_changed else {})


class _InFloat32(DisableRandomness):
    """Also for 16-bit weights, and for a module that enters autocast by itself."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.float() if value.dtype in _HALVES else value
            is_cast = isinstance(value, torch.dtype) and value in _HALVES
            return torch.float32 if is_cast and not torch_internals.in_backward() else value

        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):  # the other ranks are not waiting for it
            raise HasSideEffects("it talks to other ranks")
        if not getattr(func, "is_view", True) and not torch_internals.written_tensors(func, args, kwargs):
            args, kwargs = tuple(map(widened, args)), {key: widened(value) for key, value in kwargs.items()}
        return super().__torch_dispatch__(func, types, args, kwargs)
