"""Decide what becomes of each call of one module: it runs in groups, is checked first, or is left whole."""

from __future__ import annotations

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.intercept import as_written
from trainperf._utils.no_randomness import SameRandomness
from trainperf._utils.schedule import CheckSchedule
from trainperf._utils.source import is_library
from trainperf._utils.tree import tensors_in
from trainperf.errors import RunAgain, TrainperfError, describe_error
from trainperf.techniques.loss_watch import CheckedForms, LossForm, loss_form
from trainperf.techniques.trim_padding import lazy
from trainperf.techniques.trim_padding.calls import (
    CutPlan,
    PaddedCall,
    join,
    replace,
    shared_table_gradients,
    split_whole,
)
from trainperf.techniques.trim_padding.deferred import Deferred
from trainperf.techniques.trim_padding.experiment import (
    CheckedPlan,
    DependsOnPadding,
    HasSideEffects,
    PaddingExperiment,
)
from trainperf.techniques.trim_padding.groups import Costs, LengthGroup, choose_groups
from trainperf.techniques.trim_padding.masks import CONSTANTS, Arguments, Path, find_padding, leaves
from trainperf.techniques.trim_padding.obstacles import is_repeated_or_recorded, kind_of, lazy_arguments, obstacle
from trainperf.techniques.trim_padding.packed import Packed

if TYPE_CHECKING:
    from trainperf.techniques.trim_padding.wrapper import Trimmer

# A read of the padding costs a second call. So many end the trimming, and each call without one makes up for a tenth.
_MAX_READS, _FORGIVEN = 3, 0.1
_MAX_KEPT_CALLS = 8
_MAX_KINDS = 16
_MAX_NEW_FORMS = 24


@dataclass
class _Kind:
    """What is known of the calls that have alike arguments, while the module's switches are alike."""

    verdict: CheckedPlan | None = None
    problem: str | None = None
    failures: int = 0  # in a row
    forms: CheckedForms = field(default_factory=CheckedForms)
    new_forms: int = 0
    schedule: CheckSchedule = field(default_factory=CheckSchedule)


@dataclass(eq=False)
class _Use:
    """What is known of a module in training, or in one stage of evaluation."""

    rehearses: bool  # whether the next call runs whole, to show at no cost if its padding is read
    reads: float = 0
    reader: str | None = None  # what has ended the trimming
    kinds: dict[Any, _Kind] = field(default_factory=lambda: defaultdict(_Kind))
    origins: weakref.WeakSet[lazy.Origin] = field(default_factory=weakref.WeakSet)


# What a run has learned is left for the next, since `tune` applies the setting to the same model again and again.
_earlier_uses: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Use]] = weakref.WeakKeyDictionary()


class TrimmedModule:
    def __init__(self, trimmer: Trimmer, name: str, module: nn.Module, takes_positions: bool) -> None:
        self.trimmer, self.name, self.module, self.takes_positions = trimmer, name, module, takes_positions
        self._costs: dict[str, Costs] = {}
        self._uses = _earlier_uses.pop(module, {})

    def close(self) -> None:
        _earlier_uses[self.module] = self._uses

    def call(self, forward: Callable[[Any], Any], arguments: Arguments) -> Any:
        """If the module cannot be trimmed, those inside it get their turn. Otherwise they are left alone."""
        trimmer, grad = self.trimmer, torch.is_grad_enabled()
        if is_repeated_or_recorded() or not (padding := find_padding(arguments, trimmer.enclosing[:-1])):
            return forward(arguments.node)
        mode = None if grad else trimmer.stage, self.module.training
        use = self._uses.get(mode) or self._uses.setdefault(mode, _Use(rehearses=grad))
        call = PaddedCall(forward, arguments, padding, next(self.module.parameters()).device)
        layers = list(self.module.modules())
        if problem := obstacle(layers, call):
            trimmer.stops(use, f"{self.name} {problem}", for_good=False)
            return forward(arguments.node)
        key = kind_of(call, layers)
        kind = use.kinds[key] if key in use.kinds or len(use.kinds) < _MAX_KINDS else None
        if kind and not kind.problem:
            with trimmer.paused():
                return self._trim_if_possible(call, use, kind)
        if kind and kind.problem and not any(each.verdict for each in use.kinds.values()):
            trimmer.stops(use, kind.problem, for_good=False)
        return forward(arguments.node)

    def _trim_if_possible(self, call: PaddedCall, use: _Use, kind: _Kind) -> Any:
        self._complete_kept_outputs(use)
        if use.reader:
            self.trimmer.stops(use, use.reader, for_good=False)
            return call.forward(call.arguments.node)
        try:
            return self._trim(call, use, kind)
        except DependsOnPadding as error:
            reason, kind.failures, kind.verdict = f"{self.name} cannot run in parts: {error}", kind.failures + 1, None
            # A first call may fill a cache or install hooks, so a side effect must show twice.
            kind.problem = reason if kind.failures > isinstance(error, HasSideEffects) else None
        if not any(each.verdict for each in use.kinds.values()):
            self.trimmer.stops(use, reason, for_good=bool(kind.problem))
        return call.forward(call.arguments.node)

    def _trim(self, call: PaddedCall, use: _Use, kind: _Kind) -> Any:
        plans = self._plans(call)
        is_compared = any(isinstance(mode, SameRandomness) for mode in torch_internals.dispatch_modes())
        if is_compared and use.rehearses:  # the guard's two replays must draw the same numbers
            return call.forward(call.arguments.node)
        if kind.verdict and kind.verdict.plan not in plans:  # it was found without compiling
            kind.verdict = None
        plan = kind.verdict.plan if kind.verdict else plans[0]
        if not (groups := self._groups(call, plan)):
            return call.forward(call.arguments.node)
        is_checked = kind.schedule.is_due() or not kind.verdict or not kind.verdict.covers_groups(groups)
        if is_checked:
            self._check(call, kind, plans, with_gradients=not kind.verdict)
        assert kind.verdict
        if not kind.verdict.covers_batch(call.padding):
            self._check(call, kind, plans, with_all_padding=True)
        if kind.verdict.plan != plan and not (groups := self._groups(call, kind.verdict.plan)):
            return call.forward(call.arguments.node)
        verdict, forms = kind.verdict, list[LossForm]()
        cut = call._replace(padding=call.padding.with_starts(verdict.plan.margin))
        has_sequences = any(dims.sequences for dims in verdict.dims.values())
        if is_rehearsal := use.rehearses and has_sequences:
            self.trimmer.run.monitor.exclude_step()
            output = self._run(call, lazy.whole(call.arguments.node), forms)
            joined = split_whole(output, cut.padding, verdict.dims)
        else:
            output, joined = self._run_groups(cut, groups, verdict, forms)
        if not is_checked and any(map(kind.forms.is_new, forms)):
            kind.new_forms += 1
            if kind.new_forms > _MAX_NEW_FORMS:
                raise DependsOnPadding("its graph keeps changing")
            if self._check(call, kind, plans, with_gradients=True).plan != verdict.plan:
                return call.forward(call.arguments.node)
            is_checked = True
        for form in forms if is_checked else ():
            kind.forms.add(form)
        use.rehearses, use.reads = False, max(0, use.reads - _FORGIVEN * (not is_compared))
        masks = [mask for mask in call.padding.masks if not mask.is_labels] or call.padding.masks
        tokens = sum(max(0, end - start) for mask in masks for start, end in mask.spans)
        self.trimmer.saves(use, tokens, sum(mask.samples * mask.length for mask in masks))
        on_read = (lambda *_: None) if is_compared else functools.partial(self._on_read, use)
        origin = lazy.Origin(on_read, self._version(), is_rehearsal)
        use.origins.add(origin)
        self.trimmer.origins.add(origin)
        return self._lazy_output(call, output, joined, origin)

    def _plans(self, call: PaddedCall) -> list[CutPlan]:
        if self.trimmer.ledger.applied.compile != "none":  # a group of one sample would compile again
            return [CutPlan(splits=False)]
        if not call.padding.is_on_the_left:
            return [CutPlan(splits=True), CutPlan(splits=False)]
        passes = [False, True] if self.takes_positions and call.arguments.node.get("position_ids") is None else [False]
        return [*(CutPlan(True, margin, each) for margin in (1, 0) for each in passes), CutPlan(True), CutPlan(False)]

    def _groups(self, call: PaddedCall, plan: CutPlan) -> list[LengthGroup]:
        """None if they would not pay. A lazy argument makes them pay, since the whole call would read its padding."""
        device, padding = call.device, call.padding.with_starts(plan.margin)
        costs = self._costs.get(device.type) or self._costs.setdefault(device.type, Costs(self.module, device))
        groups = choose_groups(padding, costs, plan.splits)
        if costs.saves(padding, groups) or lazy_arguments(call):
            return groups
        self.trimmer.finds_little()
        return []

    def _check(
        self,
        call: PaddedCall,
        kind: _Kind,
        plans: list[CutPlan],
        with_gradients: bool = False,
        with_all_padding: bool = False,
    ) -> CheckedPlan:
        known, capture_logs = kind.verdict, self.trimmer.run.adapter.capture_logs
        self.trimmer.run.monitor.exclude_step()
        with_gradients &= torch.is_grad_enabled()
        # Going back to an earlier plan would forget what it failed on.
        remaining = plans[plans.index(known.plan) :] if known else plans
        experiment = PaddingExperiment(self.module, call, capture_logs, with_gradients, with_all_padding)
        if known and with_all_padding:  # on as little as one sample, which shows nothing but what the length does
            found = experiment.first_exact([known.plan])._replace(dims=known.dims)
        else:
            found = experiment.first_exact(remaining)
        kind.verdict, kind.failures = found.with_lengths_of(known), 0
        return kind.verdict

    def _run(self, call: PaddedCall, arguments: Any, forms: list[LossForm]) -> Any:
        """A graph of a new form shows that the module does something that has not been checked."""
        start = torch_internals.nodes_made()
        output = call.forward(arguments)
        size = torch_internals.nodes_made() - start
        if is_library(type(self.module).__module__):
            forms.append(LossForm((), [], (size,)))
        else:
            forms += [loss_form(each, size) for each in tensors_in(output) if each.grad_fn][:1]
        return output

    def _run_groups(
        self, call: PaddedCall, groups: list[LengthGroup], verdict: CheckedPlan, forms: list[LossForm]
    ) -> tuple[Any, Any]:
        try:
            with shared_table_gradients(self.module.modules() if len(groups) > 1 else ()):
                outputs = [self._run(call, call.cut(group, verdict.plan), forms) for group in groups]
            return outputs[0], join(outputs, groups, call.padding, verdict.dims)
        except (torch.OutOfMemoryError, TrainperfError, RunAgain):
            raise
        except Exception as error:  # if the fault is the module's own, the whole call now raises it
            raise DependsOnPadding(f"on part of the batch it fails with {describe_error(error)}") from None

    def _lazy_output(self, call: PaddedCall, output: Any, joined: dict[Path, Any], origin: lazy.Origin) -> Any:
        def again(arguments: Any) -> dict[Path, Any]:
            with as_written():
                return leaves(forward(lazy.whole(arguments)))

        forward = call.forward
        if origin.is_rehearsal:
            whole = Deferred(functools.partial(leaves, output))
        else:
            whole = Deferred(again, [call.arguments.node], self.module.modules())
            origin.deferred.add(whole)
        new, made = dict(joined), dict[Packed, Any]()
        for path, leaf in leaves(output).items():
            compute = functools.partial(_member, whole, path)
            if isinstance(known := joined.get(path), Packed):
                if known not in made:
                    made[known] = lazy.lazy_tensor(known, compute, [origin])
                new[path] = made[known]
            elif path not in joined and not isinstance(leaf, CONSTANTS):
                new[path] = lazy.lazy_object(leaf, compute, origin)
        return replace(output, new)

    def _on_read(self, use: _Use, origin: lazy.Origin, reader: str) -> None:
        reason = f"the padding in the output of {self.name} is {reader}"
        if any(each.has_lost_weights() for each in origin.deferred):
            raise TrainperfError(
                f"trim_padding=true cannot give the padded positions in an output of {self.name}, because its weights "
                "have been overwritten since. Read the output before that, or set trim_padding=false."
            )
        use.rehearses, use.reads = True, use.reads + 1
        was_stopped, use.reader = use.reader, use.reader or (reason if use.reads >= _MAX_READS else None)
        self.trimmer.stops(use, reason, for_good=bool(use.reader and not was_stopped))
        for other in [other for other in use.origins if other.version == self._version() and other is not origin]:
            other.complete()  # it is likely to be read too, and now needs no copy of its weights

    def _complete_kept_outputs(self, use: _Use) -> None:
        """A loop's variables hold the last step's outputs. Any more are being collected, and would hold memory."""

        def are_collected() -> bool:
            kept = [origin for origin in use.origins if origin.values]
            return len(kept) > _MAX_KEPT_CALLS or len({origin.version for origin in kept} - {self._version()}) > 1

        if len(use.origins) > 1 and are_collected() and (gc.collect(), are_collected())[1]:
            use.reads += _MAX_READS
            for origin in list(use.origins):
                origin.keep()

    def _version(self) -> tuple[int, int] | None:
        """It changes with the weights. A fused optimizer does not count its writes, and a loop may use none."""
        weight = next((weight for weight in self.module.parameters() if weight.requires_grad), None)
        return None if weight is None else (self.trimmer.updates, torch_internals.version_of(weight))


def _member(whole: Callable[[], dict[Path, Any]], path: Path) -> Any:
    return whole()[path]
