"""Give the outputs of a chain of frozen layers: from the store where it has them, and else by running the layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from trainperf._utils.rng import preserve_rng
from trainperf._utils.schedule import CheckSchedule
from trainperf.techniques.cache_frozen.calls import FrozenCall, Link, Refusal, Signature, TensorForm
from trainperf.techniques.cache_frozen.samples import Samples, cut, rows_of
from trainperf.techniques.cache_frozen.store import ROW_OVERHEAD, Shelf, Store

# Hashing or copying a byte takes about a third as long as so many floating-point operations.
FLOPS_FOR_A_BYTE = 100
# In each call, weights are read in full for about 0.2% of the time that is saved, which may be most of the step.
_FLOPS_FOR_A_CHECKED_BYTE, _LEAST_CHECKED_BYTES = 20_000, 2**20
_MOSTLY, _NEXT_TO_NOTHING = 0.75, 0.05


def tolerance(dtype: torch.dtype | None, device: str) -> float:
    """For the rounding that another batch brings. A GPU may compute in TF32."""
    return 3e-2 if dtype in (torch.float16, torch.bfloat16) else 1e-4 if device == "cpu" else 5e-3


class ChainListener(Protocol):
    def refuse(self, signature: Signature, refusal: Refusal) -> None: ...
    def on_changed_weights(self, signature: Signature) -> None: ...
    def on_new_samples(self, signatures: list[Signature], is_training: bool) -> None: ...
    def switch_off(self, reason: str) -> None: ...
    def report(self) -> None: ...


@dataclass(eq=False)
class Chain:
    signatures: list[Signature]
    shelf: Shelf
    is_refused: bool = False
    padding_mark: torch.Tensor | None = None  # its value in the mask. Once an output is verified, it stays
    schedule: CheckSchedule = field(default_factory=CheckSchedule)


class Chains:
    def __init__(self, store: Store, listener: ChainListener) -> None:
        self.store, self.listener = store, listener
        self.known: dict[Any, Chain] = {}
        self._work: dict[Any, float] = {}  # the most FLOPs of a sample, by the last layer of their chain
        self.has_seen_mask = self.has_hit = False
        self.ignores_padding = False  # in training: padding is no part of a key, and its outputs may be zeros
        self.filler: float | None = None  # in the experiment that allows that: the size of the values for padding
        self.has_filled = False

    def drop(self, which: Callable[[Chain], bool]) -> None:
        for key in [key for key, chain in self.known.items() if which(chain)]:
            self.store.drop(self.known.pop(key).shelf)

    def fetch(self, call: FrozenCall, outputs: list[int], is_training: bool) -> list[torch.Tensor]:
        found = self._fetch(call, outputs, is_training, is_training and self.ignores_padding)
        return [call.compute()[output] for output in outputs] if found is None else found

    def _fetch(self, call: FrozenCall, outputs: list[int], is_training: bool, ignores_padding: bool) -> Any:
        """None where the layers have to run as they are."""
        forms = [call.outcome.tensors[output] for output in outputs]
        counts = {form.shape[0] if form.shape else 0 for form in forms}
        samples = Samples(call.roots(), max(counts), ignores_padding)
        self.has_seen_mask |= samples.has_mask
        chain = self._chain_of(call, samples, is_training)
        is_new = any(output not in chain.shelf.token_dims for output in outputs)
        if len(counts) > 1 or not (samples.count and any(samples.is_batched)):
            self._refuse(chain, Refusal("returns a tensor that has no row for each sample", hides_inner_layers=False))
        elif is_new and not chain.is_refused and not self._is_worth_keeping(call, samples, forms):
            self._refuse(chain, Refusal("does too little work for the size of its outputs", is_minor=True))
        if chain.is_refused:
            return self._fetch(call, outputs, is_training, False) if samples.mask else None
        if not chain.shelf.token_dims:
            chain.padding_mark = samples.guess_padding_mark()
        if not self._read(call, samples, chain):
            return None
        shelf, lengths = chain.shelf, samples.lengths
        if is_new and samples.mask and set(lengths) == {samples.width}:  # nothing would show which sizes are lengths
            return None
        missing = [row for row, key in enumerate(samples.keys) if any((key, at) not in shelf.rows for at in outputs)]
        if len(missing) > _MOSTLY * samples.count and not samples.mask:
            call.compute()
        if is_new and (refusal := _verify(call, samples, shelf, {at: call.compute()[at] for at in outputs}, [])):
            self._refuse(chain, refusal, is_final=not samples.mask)
            return self._fetch(call, outputs, is_training, False) if samples.mask else None
        results = self._gather(call, samples, shelf, outputs, missing)
        is_due = chain.schedule.is_due() and not is_new
        if results is None or (is_due and _verify(call, samples, shelf, results, missing)):
            self.listener.switch_off(f"{call.signature.layer.name} has given another output for the same input")
            return None
        self._account(call, chain, samples, results, samples.count - len(missing))
        if is_new:
            self.listener.report()
        if self.filler is not None and samples.mask:
            results = {at: self._filled(result, shelf.token_dims[at], lengths) for at, result in results.items()}
        return list(results.values())

    def _chain_of(self, call: FrozenCall, samples: Samples, is_training: bool) -> Chain:
        calls = call.chain()
        places: dict[Any, int] = {each: place for place, each in enumerate((*calls, *samples.roots))}
        wiring = [(places[i.call], i.output) if isinstance(i, Link) else places[i] for c in calls for i in c.inputs]
        signatures = [each.signature for each in calls]
        key = (*signatures, *wiring, samples.layout, is_training)
        if key not in self.known:
            self.known[key] = Chain(signatures, Shelf(is_training))
            self.store.shelves.append(self.known[key].shelf)
        return self.known[key]

    def _is_worth_keeping(self, call: FrozenCall, samples: Samples, forms: list[TensorForm]) -> bool:
        """A single product is not, as a frozen projection beside its LoRA adapter, nor a scrap beside a long chain."""
        size = sum(root.tensor.nbytes for root in samples.roots) + samples.count * ROW_OVERHEAD
        size += sum(math.prod(form.shape) * form.dtype.itemsize for form in forms)
        flops = sum(each.outcome.flops for each in call.chain())
        matrices = sum(tensor.dim() > 1 for each in call.chain() for tensor in each.signature.state.tensors)
        if matrices < 2 or flops < FLOPS_FOR_A_BYTE * size:
            return False
        layer = call.signature.layer
        self._work[layer] = max(flops / samples.count, self._work.get(layer, 0))
        return self._work[layer] >= _NEXT_TO_NOTHING * max(self._work.values())

    def _refuse(self, chain: Chain, refusal: Refusal, is_final: bool = True) -> None:
        """Without its last layer the chain may do. One odd batch does not end a layer that has done so far."""
        last, chain.is_refused = chain.signatures[-1], True
        others = (each for each in self.known.values() if not each.is_refused and each.signatures[-1] is last)
        if is_final and not any(each.shelf.rows for each in others):
            self.listener.refuse(last, refusal)

    def _read(self, call: FrozenCall, samples: Samples, chain: Chain) -> bool:
        """Make the keys. False if the weights have changed."""
        budgets = {each.signature: each.outcome.flops / _FLOPS_FOR_A_CHECKED_BYTE for each in call.chain()}
        looks = [
            each.state.contents.look(max(size, _LEAST_CHECKED_BYTES / len(budgets))) for each, size in budgets.items()
        ]
        looks = samples.read(looks, chain.padding_mark)
        self.store.receive()
        changed = [each for each, look in zip(budgets, looks, strict=True) if each.state.contents.have_changed(look)]
        for signature in changed:
            self.listener.on_changed_weights(signature)
        return not changed

    def _gather(
        self, call: FrozenCall, samples: Samples, shelf: Shelf, outputs: list[int], missing: list[int]
    ) -> dict[int, torch.Tensor] | None:
        """None if the layers no longer give what was predicted."""
        forms, whole = call.outcome.tensors, call.outputs
        results = {
            at: whole[at] if whole else shelf.assemble(samples.keys, at, forms[at], samples.lengths) for at in outputs
        }
        for rows in filter(None, [missing] if whole else samples.groups(missing)):
            length = None if whole or not samples.mask else max(samples.lengths[row] or 0 for row in rows)
            # Never one row alone, whose dimension a `squeeze` would remove.
            copies = 2 if len(rows) == 1 < samples.count else 1
            fresh = whole or [each.detach() for each in call.run(samples.select(rows * copies, length))[1]]
            for at in outputs:
                dims = shelf.token_dims[at]
                if at >= len(fresh) or fresh[at].shape[1:] != cut(forms[at].empty("meta"), dims, length).shape[1:]:
                    return None
                new = fresh[at] if not whole or len(rows) == samples.count else rows_of(fresh[at], rows)
                self.store.put(shelf, at, new, [(samples.keys[row], samples.lengths[row]) for row in rows])
                for place, row in enumerate([] if whole else rows):
                    cut(results[at], dims, length)[row] = new[place]
        return results

    def _account(self, call: FrozenCall, chain: Chain, samples: Samples, results: dict[int, Any], hits: int) -> None:
        layer, is_training = call.signature.layer, chain.shelf.is_training
        self.has_hit |= hits > 0 and call.outputs is None and self.filler is None
        for at, result in results.items() if is_training else ():
            shares = [((n or 1) / (samples.width or 1)) ** len(chain.shelf.token_dims[at]) for n in samples.lengths]
            self.store.expect((layer, at), round(result.nbytes * sum(shares) / len(shares)), samples.count)
        if self.filler is not None:  # padding may yet turn out to be needed
            return
        if is_training and (reason := self.store.why_too_large()):
            self.listener.switch_off(reason)
        elif self.store.are_samples_new(layer, is_training, hits, samples.count):
            self.listener.on_new_samples(chain.signatures, is_training)

    def _filled(self, result: torch.Tensor, dims: tuple[int, ...], lengths: list[Any]) -> torch.Tensor:
        """The values vary, since a norm would make any constant zero."""
        pattern = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
        filled = torch.empty_like(result).copy_(pattern.mul_(self.filler or 0))
        for row, length in enumerate(lengths):
            cut(filled[row : row + 1], dims, length).copy_(cut(result[row : row + 1], dims, length))
        self.has_filled |= not dims or min(lengths) < result.shape[dims[0]]
        return filled


def _verify(
    call: FrozenCall, samples: Samples, shelf: Shelf, results: dict[int, torch.Tensor], missing: list[int]
) -> Refusal | None:
    """Run one sample without the others and without its padding. That also shows which sizes are lengths."""
    kept = [row for row in range(samples.count) if row not in missing] or missing
    is_new = any(at not in shelf.token_dims for at in results)
    row = min(kept, key=lambda row: (is_new and samples.lengths[row], samples.keys[row]))
    length, copies = samples.lengths[row], min(2, samples.count)
    mixes = Refusal("gives a sample other outputs in another batch")
    try:
        with preserve_rng() as random_state:
            structure, alone = call.run(samples.select([row] * copies, length))
            if random_state.changed():
                return mixes
    except torch.OutOfMemoryError:
        raise
    except Exception:  # as when the batch's size is built in, or the batch is not the first dimension
        return mixes
    if structure.description != call.outcome.structure.description:
        return mixes._replace(hides_inner_layers=False)
    found = {}
    for at, result in results.items():
        sizes = list(zip(result.shape, alone[at].shape, strict=False))
        dims = tuple(dim for dim, pair in enumerate(sizes) if dim and pair == (samples.width, length) != pair[::-1])
        found[at] = shelf.token_dims.get(at, dims)
        expected = cut(result[row : row + 1], found[at], length)
        if alone[at].shape != (copies, *expected.shape[1:]):
            return mixes._replace(hides_inner_layers=False)
        expected, again = (each.detach().nan_to_num(0, 0, 0).double() for each in (expected, alone[at]))
        dtypes = (call.modes.autocast, result.dtype, *(weight.dtype for weight in call.signature.state.weights))
        limit = max(tolerance(dtype, call.modes.device) for dtype in set(dtypes))
        if not (again - expected).norm() <= limit * expected.norm() * copies**0.5:
            return mixes
    shelf.token_dims |= found
    return None
