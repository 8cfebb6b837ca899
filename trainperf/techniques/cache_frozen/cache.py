"""Watch every module's calls, and take over those of the outermost frozen ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.intercept import Depth, intercept
from trainperf._utils.patch import Undo, override, undo_all, undoing
from trainperf._utils.torch_internals import has_dispatch_mode
from trainperf.errors import NoEffect
from trainperf.records.notes import NoteKind
from trainperf.techniques.cache_frozen import calls
from trainperf.techniques.cache_frozen.calls import (
    ChainInput,
    FrozenCall,
    FrozenOutput,
    LateBackward,
    Link,
    Refusal,
    Signature,
)
from trainperf.techniques.cache_frozen.chains import Chains
from trainperf.techniques.cache_frozen.contents import watch_data
from trainperf.techniques.cache_frozen.layers import Layer, TrainedWeights
from trainperf.techniques.cache_frozen.observation import observe, refusal_on_sight
from trainperf.techniques.cache_frozen.padding import PaddingCheck
from trainperf.techniques.cache_frozen.state import LayerState
from trainperf.techniques.cache_frozen.store import Store
from trainperf.techniques.eager import why_not_eager

if TYPE_CHECKING:
    from trainperf.core.run import Run

_KEY = "cache_frozen"
_MAX_STATES, _MAX_SIGNATURES, _MAX_WEIGHT_CHANGES = 8, 64, 2


def cache_frozen(run: Run) -> Undo:
    if reason := why_not_eager(run):
        raise NoEffect(reason)
    if not run.adapter.is_training:
        raise NoEffect("outside training, each sample comes only once")
    cache = FrozenCache(run)
    run.undo.callback(watch_data())
    run.guard.suspect(_KEY, cache.suspended)
    run.guard.watch(_KEY, PaddingCheck(run, cache.chains))
    modules = [(name, each) for name, each in run.model.named_modules() if not isinstance(each, torch.jit.ScriptModule)]
    undos = [intercept(module, functools.partial(cache.forward, Layer(name, module))) for name, module in modules]
    for undo in undos:  # again at the end: if the setting ends within a replay, that puts the wrappers back
        run.undo.callback(undo)
    return undo_all([cache.close, *undos])


class FrozenCache:
    def __init__(self, run: Run) -> None:
        self.run, self.trained, self.chains = run, TrainedWeights(run), Chains(Store(run), self)
        self.is_suspended = self._has_started = False
        self._inside = Depth()  # of frozen layers that run as they are, and whose parts would fare no better
        self._reason, self._has_reason = "the model has no frozen first layers", False

    def suspended(self) -> Any:
        return undoing(override(self, "is_suspended", True))

    def close(self) -> None:
        self.is_suspended = True
        self.chains.drop(lambda _: True)

    def forward(self, layer: Layer, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_suspended or self._inside:
            return original(*args, **kwargs)
        self.trained.note_call(layer)
        if layer.is_ruled_out or not self._is_frozen(layer):
            return original(*args, **kwargs)
        is_training = self._is_training()
        layer.has_run_in_training |= is_training
        may_repeat = is_training or (layer.has_run_in_training and not layer.changes_in_training)
        if may_repeat and is_training not in layer.stopped and not self._is_watched():
            return self._put_off(layer, original, args, kwargs, is_training)
        with self._inside():
            return original(*args, **kwargs)

    def _is_training(self) -> bool:
        """A step may call its frozen layers without gradients, and a whole model may train in `eval` mode."""
        monitor, module = self.run.monitor, self.trained.module
        if torch.is_grad_enabled():
            return True
        if torch.is_inference_mode_enabled() and monitor.steps and not monitor.in_batch:
            return False
        return (self.run.model.training or monitor.in_batch) if module is None else module.training

    def _is_watched(self) -> bool:
        """A dispatch mode counts operators or changes them, as a replay's does with dropout. It gets the real ones."""
        if has_dispatch_mode() and self.chains.filler is None:
            return True
        return bool(torch_internals.global_forward_hooks()) or torch_internals.in_function_transform()

    def _is_frozen(self, layer: Layer) -> bool:
        if not self._has_started:
            self._has_started = True
            self.report()
        if layer.trained_weight is not None and self.trained.first_in([layer.trained_weight]) is not None:
            return False
        weights = layer.states[0].weights if layer.states else layer.module.parameters()
        layer.trained_weight = self.trained.first_in(weights)
        if layer.trained_weight is not None and layer.states:
            self._forget(layer, "has thawed")
        return layer.trained_weight is None

    def _put_off(self, layer: Layer, original: Callable[..., Any], args: Any, kwargs: Any, is_training: bool) -> Any:
        arguments, given = calls.take_apart((args, kwargs), is_output=False)
        if any(each.requires_grad for each in given):  # then it follows a layer that trains, also in evaluation
            layer.is_ruled_out = True
            self._forget(layer, "is given an input that needs a gradient")
            return original(*args, **kwargs)
        inputs = _inputs(given, layer.masks_in(args, kwargs)) if arguments.description else []
        is_linked = any(isinstance(each, Link) for each in inputs)
        has_weights = next(layer.module.parameters(), None) is not None
        if not (given and (is_linked or has_weights)) or (state := self._state_of(layer)) is None:
            return original(*args, **kwargs)
        forms = [(each.dtype, each.device, each.dim()) for each in given]
        weights = [weight for weight in state.weights if weight.requires_grad] if torch.is_grad_enabled() else []
        if weights and torch_internals.is_being_checkpointed():  # its second run must save what the first has saved
            return original(*args, **kwargs)
        modes = calls.current_modes(self.run.device.type)
        key = (arguments.description, len(weights), modes.has_grad, modes.autocast, *forms, *map(type, inputs))
        signature = self._signature(layer, state, key)
        if not (signature.refusal or arguments.description):
            self.refuse(signature, Refusal("is given an object that it may change, as under `use_cache=True`"))
        if is_training:
            layer.changes_in_training = bool(signature.refusal and signature.refusal.changes_buffers)
        if signature.refusal:
            with self._inside(signature.refusal.hides_inner_layers):
                return original(*args, **kwargs)

        call = FrozenCall(signature, original, arguments, inputs, modes)
        sizes = tuple(size for each in given for size in each.shape)
        if outcome := signature.predict(sizes):
            call.outcome = outcome
        else:
            output, refusal = observe(call, given, may_need_grad=bool(weights))
            if refusal:
                self.refuse(signature, refusal)
                return output
            signature.learn(sizes, call.outcome)
        for earlier in call.earlier:
            earlier.outputs = None
        result = call.outcome.structure.fill(self._outputs(call, given, weights, is_training))
        layer.remember(result)
        return result

    def _outputs(self, call: FrozenCall, given: list[Any], weights: list[Any], is_training: bool) -> list[Any]:
        signature, count = call.signature, len(call.outcome.tensors)
        has_grad = any(each.requires_grad for each in call.outcome.tensors)
        needed = list(range(count)) if has_grad else sorted(at for at in signature.needed if at < count)
        if has_grad or len(needed) < count:
            for root in call.roots():
                root.keep()
        found = dict(zip(needed, self.chains.fetch(call, needed, is_training) if needed else [], strict=True))
        call.outputs = None if needed else call.outputs  # they are the caller's now
        if has_grad:
            notify = functools.partial(self.trained.changing.update, weights)
            return list(LateBackward.apply(call, list(found.values()), notify, *weights))
        fetch = functools.partial(self._fetch_late, is_training)
        outputs = [found[at] if at in found else FrozenOutput(Link(call, at), fetch) for at in range(count)]
        if signature.overwrites:
            overwritten, at = given[signature.overwrites[0]], signature.overwrites[1]
            overwritten.source = found.get(at, Link(call, at))
            outputs[at] = found.get(at, overwritten)
        return outputs

    def _fetch_late(self, is_training: bool, link: Link) -> torch.Tensor:
        call, output = link
        call.signature.needed.add(output)
        if self.is_suspended or call.signature.refusal or self._is_watched():
            return call.compute()[output]
        return self.chains.fetch(call, [output], is_training)[0]

    def _state_of(self, layer: Layer) -> LayerState | None:
        if state := layer.state():
            return state
        if len(layer.states) == _MAX_STATES or len(layer.signatures) >= _MAX_SIGNATURES:
            layer.is_ruled_out = True
            self._forget(layer, "has attributes that keep changing")
            return None
        layer.states.insert(0, LayerState(layer.module))
        return layer.states[0] if self._is_frozen(layer) else None

    def _signature(self, layer: Layer, state: LayerState, key: Any) -> Signature:
        if (signature := layer.signatures.get((state, key))) is None:
            signature = Signature(layer, state)
            if len(layer.signatures) >= _MAX_SIGNATURES:
                self.refuse(signature, Refusal("has arguments that keep changing"))
                return signature
            layer.signatures[state, key] = signature
            if refusal := refusal_on_sight(state):
                self.refuse(signature, refusal)
        return signature

    # What the chains find out

    def refuse(self, signature: Signature, refusal: Refusal) -> None:
        signature.refusal = refusal
        self.chains.drop(lambda chain: signature in chain.signatures)
        if signature.state.weights and not (self._has_reason and refusal.is_minor):
            self._reason, self._has_reason = f"{signature.layer.name} {refusal.reason}", not refusal.is_minor
        self.report()

    def on_changed_weights(self, signature: Signature) -> None:
        """Loading weights once only empties the cache."""
        layer, weights = signature.layer, signature.state.weights
        layer.weight_changes += 1
        self.chains.drop(lambda chain: any(each.layer is layer for each in chain.signatures))
        if layer.weight_changes > _MAX_WEIGHT_CHANGES or any(weight.grad is not None for weight in weights):
            layer.is_ruled_out = True
            self.trained.changing.update(weights)
            self._forget(layer, "has weights that keep changing")

    def on_new_samples(self, signatures: list[Signature], is_training: bool) -> None:
        layers = {signature.layer for signature in signatures}
        for layer in layers:
            layer.stopped.add(is_training)
        self.chains.drop(lambda each: each.shelf.is_training == is_training and each.signatures[-1].layer in layers)
        if is_training:
            self._reason = f"the inputs of {signatures[0].layer.name} do not repeat, as under augmentation"
            self.report()

    def switch_off(self, reason: str) -> None:
        self.close()
        self.run.ledger.waste.pop(_KEY, None)
        self.run.ledger.switch_off(_KEY, reason)

    def report(self) -> None:
        ledger, chains = self.run.ledger, self.chains.known.values()
        kept = [chain for chain in chains if chain.shelf.token_dims and not chain.is_refused]
        frozen = {w for each in kept if each.shelf.is_training for s in each.signatures for w in s.state.weights}
        if _KEY in ledger.switched_off:
            return
        if frozen:
            share = sum(map(torch.numel, frozen)) / max(1, sum(map(_size, self.run.model.parameters())))
            ledger.waste[_KEY] = f"frozen layers with {min(1, share):.0%} of the weights run again in every epoch"
            ledger.resume(_KEY)
        elif not (self.chains.has_hit or kept):
            ledger.waste.pop(_KEY, None)
            ledger.skip(_KEY, self._reason)
        elif ledger.waste.pop(_KEY, None):
            ledger.note(NoteKind.OTHER, f"cache_frozen=true has dropped the training set's outputs: {self._reason}.")

    def _forget(self, layer: Layer, reason: str) -> None:
        was_kept = any(each.layer is layer for chain in self.chains.known.values() for each in chain.signatures)
        self.chains.drop(lambda chain: any(each.layer is layer for each in chain.signatures))
        if was_kept or layer.weight_changes or len(layer.states) == _MAX_STATES:
            self._reason, self._has_reason = f"{layer.name} {reason}", True
            self.report()
        layer.states, layer.signatures = [], {}


def _size(weight: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(weight) else weight.numel()


def _inputs(given: list[torch.Tensor], masks: set[int]) -> list[ChainInput | Link]:
    """A tensor that earlier layers of the chain were given too, such as a mask, stays one root."""
    sources = [each.source if isinstance(each, FrozenOutput) else each for each in given]
    roots = {id(root.given): root for each in sources if isinstance(each, Link) for root in each.call.roots()}
    inputs: list[ChainInput | Link] = []
    for tensor, source in zip(given, sources, strict=True):
        if isinstance(source, Link):
            inputs.append(source)
            continue
        root = roots.get(id(tensor))
        if root is None or root.version != torch_internals.version_of(tensor):
            root = ChainInput(tensor)
        root.is_mask |= id(tensor) in masks
        inputs.append(root)
    return inputs
