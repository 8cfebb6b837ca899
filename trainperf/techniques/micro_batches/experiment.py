"""Find out how a loss is reduced over its samples, by replaying the step on a few of them and on their two halves."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.patch import override
from trainperf._utils.rng import preserve_rng
from trainperf._utils.snapshot import Snapshot
from trainperf._utils.step import Step, copy_batch, loss_of
from trainperf.data.batching import Span, experiment_spans
from trainperf.techniques.fsdp import RanksDiverged
from trainperf.techniques.micro_batches.outputs import StepOutput
from trainperf.techniques.micro_batches.rules import LossRules, Observation, TermValue, infer_rules, merge_rules
from trainperf.techniques.micro_batches.slicing import BatchSlicer
from trainperf.techniques.micro_batches.terms import ScalarValues, read_terms

if TYPE_CHECKING:
    from trainperf.core.run import Run

# Further sets of samples to try, as long as none has had a loss.
_SPARE_ATTEMPTS = 3
# Halves of this many samples have two each. A step that calls `squeeze` fails on one.
_TWO_PAIRS = 4
# An averaged copy of a model is no larger than the model. What is far larger is a frozen backbone, too costly to copy.
_MAX_FROZEN_SHARE = 2
# A loss that has fallen below this share of its start is mostly rounding, as that of confident predictions is.
ROUNDING_FLOOR = 0.02
_LARGE_ELEMENTS = 2**12
_RANKINGS = ("topk", "sort", "kthvalue")


def find_rules(
    run: Run, slicer: BatchSlicer, step: Step, batch: Any, attempts: range, largest_loss: float
) -> LossRules | None:
    """Every rank must call it. None if the experiment worked on no rank. Each attempt takes other samples."""
    loaders, world = run.loaders, run.world
    cut = functools.partial(slicer.cut, batch, loaders.batch_info, run.share.samples)
    experiment = _LossExperiment(run, step, cut, largest_loss)
    fewest = min(world.gather(run.share.samples))  # the ranks make as many passes, since one may hold collectives
    size, attempt = loaders.micro_batch_size, attempts.start
    found: list[LossRules] = []
    while attempt < attempts.stop + _SPARE_ATTEMPTS and (spans := experiment_spans(fewest, size, attempt)):
        rules, failed = None, False
        try:
            rules = experiment.on(spans)
        except RanksDiverged:
            raise
        except Exception:  # if the fault is the step's own, the real pass raises it again
            failed = True
        outcomes = world.gather((rules, failed))
        found += [rules for rules, _ in outcomes if rules]
        failed = any(failed for _, failed in outcomes)
        if found and (failed or attempt + 1 >= attempts.stop):
            break
        if not failed:
            attempt += 1
        elif spans[0][1] - spans[0][0] < _TWO_PAIRS <= fewest and slicer.can_slice:
            size = _TWO_PAIRS
        elif slicer.can_slice and loaders.has_custom_collate:
            # A step that packs sequences expects its longest to fill the padding.
            slicer.can_slice, size, attempt = False, loaders.micro_batch_size, attempts.start
        else:
            break
    for rules in found:
        rules.per_call = set.intersection(*(each.per_call for each in found))
    return merge_rules(found) if found else None


@dataclass
class _LossExperiment:
    run: Run
    step: Step
    cut: Callable[[Span], Any]  # it may run the user's transfer hooks, so it is called only within a replay
    largest_loss: float  # in earlier experiments

    def __post_init__(self) -> None:
        self.weights = [param for param in self.run.model.parameters() if not torch.nn.parameter.is_lazy(param)]

    def on(self, spans: list[Span]) -> LossRules | None:
        """`spans` are some samples, and then their halves. None if the step gave no loss to judge."""
        with _comparable(self.run.model):
            passes = [observation for span in spans if (observation := self._observe(span))]
            if len(passes) < len(spans) or not 0 < abs(passes[0].loss.value) < math.inf:
                return None
            tolerance = _tolerance(self.weights)
            noise = tolerance * ROUNDING_FLOOR * self.largest_loss
            rules = infer_rules(passes[0], passes[1:], tolerance, self.run.loaders.has_custom_collate, noise)
            second = self._second_loss(spans[0], rules.per_call) if rules.accumulated else None
            if self._loss_ranks_samples(spans[0], passes, tolerance):
                rules.problem = rules.problem or "the loss ranks the samples of a batch, as when it keeps the hardest"
        if second is not None and not math.isclose(second, passes[0].loss.value, rel_tol=tolerance, abs_tol=noise):
            name = min(rules.accumulated)
            rules.problem = f"the step changes {name} from its samples, and reads it back in the next call"
        return rules

    def _observe(self, span: Span) -> Observation | None:
        model, seen = self.run.model, []

        def observe(_: None) -> Any:
            batch, addresses = copy_batch(self.cut(span)), _addresses(model)
            with _WatchOperators() as operators, ScalarValues() as scalars:
                output = self.step.function(batch)
            if (loss := loss_of(output)) is not None and loss.grad_fn is not None:
                whole = TermValue.of(read_terms(loss, None)[1][0])
                terms = {term.key: TermValue.of(term) for term in read_terms(loss, scalars.values)[1]}
                now = _addresses(model).items()
                written = {name for name, at in now if at in operators.written or at != addresses.get(name)}
                seen.append(
                    Observation(span[1] - span[0], whole, terms, operators.counted_data, written, operators.ranked)
                )
            return output

        result = self._replay(observe)
        for observation in seen:
            observation.numbers, observation.changes = (
                StepOutput(0, result.logged, result.output).numbers(),
                result.changes,
            )
        return next(iter(seen), None)

    def _loss_ranks_samples(self, span: Span, passes: list[Observation], tolerance: float) -> bool:
        """The top k of a few samples are all of them, so the halves add up, and those of a whole batch would not."""
        whole, half = passes[:2]
        longer = {number for number, (a, b) in enumerate(zip(whole.ranked, half.ranked, strict=False)) if a > b}
        if not longer:
            return False

        def spoiled(_: None) -> Any:
            batch = copy_batch(self.cut(span))
            with _WatchOperators(spoil=longer):
                return self.step.function(batch)

        try:  # a ranking that only serves a logged metric leaves the loss as it is
            loss = self._replay(spoiled).loss
        except (RuntimeError, IndexError, ValueError):
            return bool(longer)
        return loss is None or not math.isclose(loss, whole.loss.value, rel_tol=tolerance)

    def _second_loss(self, span: Span, per_call: set[str]) -> float | None:
        """The loss of the same samples in a second call, with only the state restored that is between micro-batches."""

        def call() -> Any:
            with preserve_rng(self.run.device):
                batch = copy_batch(self.cut(span))
                with DisableRandomness():
                    return self.step.function(batch)

        def twice(_: None) -> Any:
            before = Snapshot(self.run.model, frozen_weights=True, only=per_call)
            call()
            before.restore()
            return call()

        return self._replay(twice).loss

    def _replay(self, function: Callable[[None], Any]) -> Any:
        replay = functools.partial(
            self.run.replay,
            self.step._replace(function=function),
            None,
            backward=False,
            # Without autocast where the weights allow, so that rounding hides nothing.
            autocast=any(weight.dtype != torch.float32 for weight in self.weights),
            frozen_weights=may_copy_frozen(self.run.model),
        )
        # Two samples, or fp32, may need more than a micro-batch has. But there is no backward pass to keep them for.
        try:
            return replay(within=torch.autograd.graph.saved_tensors_hooks(_unless_large, _placeholder))
        except _NeedsActivations:
            may_offload = self.run.device.type == "cuda"
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # torch.func refuses them
                raise
            may_offload = False
        return replay(within=torch.autograd.graph.save_on_cpu() if may_offload else None)


class _NeedsActivations(Exception):
    """The step takes a gradient itself, as for a gradient penalty."""


def _unless_large(tensor: torch.Tensor) -> Any:
    is_dropped = tensor.grad_fn is not None and _has_address(tensor) and not tensor.is_nested
    return (tensor.new_zeros(()), tensor.shape) if is_dropped and tensor.numel() > _LARGE_ELEMENTS else tensor.detach()


def _placeholder(saved: Any) -> torch.Tensor:
    """Reading the loss's terms asks an activation only for its shape."""
    if torch.is_tensor(saved):
        return saved
    if torch_internals.in_backward():
        raise _NeedsActivations
    return saved[0].expand(saved[1])


def may_copy_frozen(model: torch.nn.Module) -> bool:
    """Whether a replay can afford to restore the frozen weights."""
    weights = [weight for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight)]
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    return sum(weight.numel() for weight in weights) - trainable <= _MAX_FROZEN_SHARE * trainable


@contextlib.contextmanager
def _comparable(model: torch.nn.Module) -> Iterator[None]:
    """Uncompiled, so that the loss's graph can be read, and with BatchNorm in eval mode, since it has its own note."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in model.modules():
            if isinstance(layer, torch_internals.BatchNorm):
                undo.callback(override(layer, "training", False))
        yield


class _WatchOperators(DisableRandomness):
    def __init__(self, spoil: Collection[int] = ()) -> None:
        super().__init__()
        self.spoil = spoil  # the rankings, by their order, that are to give zeros
        self.ranked: list[int] = []  # how many values each `topk` or `sort` chose from
        self.counted_data = False  # whether anything was counted or selected by value, as a mask's entries are
        self.written: set[int] = set()  # the addresses of the tensors that were changed in place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, tags = super().__torch_dispatch__(func, types, args, kwargs), getattr(func, "tags", ())
        if tags and torch.Tag.nondeterministic_seeded not in tags:
            if func.overloadpacket.__name__.endswith("_"):
                targets = args[0] if isinstance(args[0], list) else args[:1]
                self.written.update(tensor.data_ptr() for tensor in targets if _has_address(tensor))
            self.counted_data = self.counted_data or _counts(func, tags, args)
            if func.overloadpacket.__name__ in _RANKINGS and args[0].is_floating_point() and args[0].dim():
                given = dict(zip(torch_internals.argument_names(func), args, strict=False)) | (kwargs or {})
                self.ranked.append(args[0].shape[given.get("dim", -1)])
                if len(self.ranked) - 1 in self.spoil:
                    return tuple(each.zero_() for each in output)
        return output


def _counts(func: Any, tags: Any, args: Any) -> bool:
    name = func.overloadpacket.__name__
    if name.startswith("nll_loss"):  # its mean leaves ignored labels out
        return args[torch_internals.argument_names(func).index("reduction")] == torch_internals.MEAN_REDUCTION
    if torch.Tag.data_dependent_output in tags:  # `item`
        return not args[0].requires_grad
    if name.rstrip("_") in ("div", "mul"):
        scalars = [arg for arg in args[:2] if isinstance(arg, torch.Tensor) and arg.numel() == 1]
        return any(not scalar.requires_grad for scalar in scalars)
    return torch.Tag.dynamic_output_shape in tags


def _has_address(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _addresses(model: torch.nn.Module) -> dict[str, int]:
    """Of the frozen weights and the buffers."""
    if any(map(torch_internals.is_sharded, model.parameters())):  # gathering them moves them
        return {}
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.data_ptr() for name, tensor in tensors if _has_address(tensor) and not tensor.requires_grad}


def _tolerance(weights: list[torch.nn.Parameter]) -> float:
    """The relative difference that rounding explains. A GPU picks kernels by size, and may run them in TF32."""
    if any(weight.element_size() < 4 for weight in weights):
        return 0.05
    return 2e-5 if all(weight.is_cpu for weight in weights) else 2e-3
