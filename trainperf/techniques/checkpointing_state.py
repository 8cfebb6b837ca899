"""Save what one call of a checkpointed block reads and changes, so that recomputing it is exact."""

import contextlib
import copy
import functools
import operator
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.crawl import Slot, crawl, references
from trainperf._utils.optional import np
from trainperf._utils.rng import global_generators
from trainperf._utils.snapshot import MAX_DEPTH, Snapshot
from trainperf._utils.source import globals_used, is_library

_ATTENTION_SWITCHES = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
# The version of each input and a weak reference to its copy. A mask that every block is given is copied once.
_input_copies = WeakIdKeyDictionary()


class SavedInput:
    """An argument, or an activation held in an attribute. A recomputation gets a detached tensor, never this one."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # No reference to the tensor's graph: that holds earlier snapshots, and so memory would grow with each step.
        self.values, self.requires_grad = tensor.detach(), tensor.requires_grad
        self.attributes = dict(vars(tensor)) if type(tensor) is torch.Tensor else {}
        self.device, self.version = tensor.device, torch_internals.version_of(tensor)
        self.copy: torch.Tensor | None = None

    @property
    def changed(self) -> bool:
        return torch_internals.version_of(self.values) != self.version

    def rebuilt(self) -> torch.Tensor:

        values = self.copy.to(self.device) if self.changed and self.copy is not None else self.values
        tensor = values.detach().requires_grad_(self.requires_grad)
        tensor = tensor.clone() if self.changed else tensor  # the block may change it again
        vars(tensor).update(self.attributes)
        return tensor


class BlockSnapshot(Snapshot):
    """A block's state, its arguments, and what its hooks and its code refer to, just before a call.

    `copy_inputs_to` keeps copies of the inputs, on the host or on their own device, in case they are changed in place.
    """

    def __init__(self, block: nn.Module, args: Any, kwargs: Any, copy_inputs_to: str | None) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self.inputs: dict[int, SavedInput] = {}
        self._block, self._copy_inputs_to, self._in_arguments = block, copy_inputs_to, False
        self._tuples: set[int] = set()  # the identities of those that may hold a tensor
        self._hooks: list[Any] = []
        self._classes: dict[type, None] = {}
        self._attention = [backend for backend, is_on in _ATTENTION_SWITCHES.items() if is_on()]
        super().__init__(block)
        while self._hooks:
            self._add_hook(self._hooks.pop())
        self._in_arguments = True
        self._add("args", self.args, MAX_DEPTH + 1)
        self._add("kwargs", self.kwargs, MAX_DEPTH + 1)
        self._in_arguments = False
        self._shared = self._shared_entries()
        self.entries = self._with_replaced(self.entries, self.inputs)

    def finish(self) -> None:
        """Call this once the block has run."""
        self.args.clear()
        self.kwargs.clear()
        self.entries += filter(_should_restore, self._shared)
        self._shared, self._seen = [], set()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Within this, everything is as it was before the call, and `args` and `kwargs` are filled again."""
        rebuilt_inputs = {id(watched): watched.rebuilt() for watched in self.inputs.values()}
        restorable = []
        for entry in self.entries:
            # After `self.total += loss` the tensor is part of the graph, and a second sum must not reach it.
            if isinstance(entry, entries.TensorValues) and entry.tensor.grad_fn is not None:
                rebuilt_inputs[id(entry.tensor)] = entry.saved.clone()
            else:
                restorable.append(entry)
        present = [entry.current() for entry in restorable]
        try:
            for entry in self._with_replaced(restorable, rebuilt_inputs):
                entry.restore()
            with self._same_attention():
                yield
        finally:
            for entry in present:
                entry.restore()

    def _with_replaced(self, saved: list[entries.Entry], replacements: dict[int, Any]) -> list[entries.Entry]:
        """The entries, with some of the objects that they hold replaced. `replacements` is keyed by `id`."""
        suspects = self._tuples | replacements.keys()

        def replaced(entry: entries.Entry) -> entries.Entry:
            if suspects.isdisjoint(map(id, _held_by(entry))):
                return entry
            changed: Any = copy.copy(entry)
            members = [self._replaced(member, replacements) for member in _held_by(entry)]
            changed.saved = (
                dict(zip(changed.saved, members, strict=True)) if isinstance(changed.saved, dict) else members
            )
            return changed

        return list(map(replaced, saved))

    def _replaced(self, value: Any, replacements: dict[int, Any]) -> Any:
        # Not a recursive closure: that is a reference cycle, which keeps the block's inputs until the next collection.
        if id(value) not in self._tuples or not issubclass(type(value), tuple):
            return replacements.get(id(value), value)
        members = [self._replaced(member, replacements) for member in value]
        if all(map(operator.is_, members, value)):
            return value
        rebuilt = getattr(value, "_make", type(value))(members)  # named tuples have `_make`
        self._tuples.add(id(rebuilt))
        return rebuilt

    def _same_attention(self) -> contextlib.AbstractContextManager[Any]:
        now = [backend for backend, is_on in _ATTENTION_SWITCHES.items() if is_on()]
        return contextlib.nullcontext() if now == self._attention else sdpa_kernel(self._attention)

    def _add_module(self, prefix: str, module: nn.Module, depth: int) -> None:
        # Also the mode, the hooks and which weights are bound, which the project may change before the backward pass.
        parameters, buffers, children = torch_internals.tables_of(module)
        hooks = torch_internals.forward_hooks_of(module)
        tables = filter(None, (vars(module), parameters, children))
        self.entries += [entries.Attributes(prefix, table, lambda _: True) for table in tables]
        self.entries += [entries.ContainerItems(prefix, table) for table in hooks]
        if buffers:
            self._add_table(prefix, buffers, depth)
        self._add_attributes(prefix, module, depth)
        self._classes[type(module)] = None
        if module is not self._block:  # the block's own hooks run outside its `forward`, and so only once
            self._hooks += [hook for table in hooks for hook in table.values()]

    def _add_hook(self, hook: Any) -> None:
        """A hook may change the output, so it runs again. What it collects is taken back."""
        if isinstance(hook, functools.partial):
            self._hooks.append(hook.func)
            self._add("hook", (hook.args, hook.keywords), MAX_DEPTH)
        elif isinstance(hook, types.MethodType):
            self._hooks.append(hook.__func__)
            self._add("hook", hook.__self__, MAX_DEPTH)
        elif not isinstance(hook, types.FunctionType):
            self._add("hook", hook, MAX_DEPTH)
        elif not is_library(hook.__module__):
            self._add("hook", hook.__defaults__, MAX_DEPTH)
            for cell in hook.__closure__ or ():
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    self.entries.append(entries.Property("hook", cell, "cell_contents"))
                    self._add("hook", cell.cell_contents, MAX_DEPTH)
            for table, name in globals_used(hook):
                self.entries.append(entries.Attributes("", table, name.__eq__))
                self._add(name, table[name], MAX_DEPTH)

    def _shared_entries(self) -> list[entries.Entry]:
        """What the block may share with other code: global generators, and values of its classes and their modules."""
        kept, self.entries = self.entries, []
        inputs, self.inputs = self.inputs, {}
        self._copy_inputs_to = None
        generators = global_generators(torch.device("cpu"))
        for name in ("python", "numpy"):  # torch's checkpoint restores its own
            self._add(name, generators[name], 1)
        for slot in (slot for kind in list(self._classes) for slot in _shared_slots(kind)):
            if not issubclass(type(value := slot.get()), torch.Tensor | np.ndarray | nn.Module):
                self._add(slot.key, value, 3)
        shared, self.entries, self.inputs = self.entries, kept, inputs
        return shared

    def _holds_state(self, kind: type) -> bool:
        is_callback = any(base.__name__ == "Callback" for base in kind.__mro__)
        return super()._holds_state(kind) or (is_callback and not is_library(kind.__module__))

    def _entry_for(self, name: str, value: Any) -> entries.Entry | None:
        if issubclass(type(value), tuple) and any(issubclass(type(member), torch.Tensor | tuple) for member in value):
            self._tuples.add(id(value))
        is_activation = issubclass(type(value), torch.Tensor) and not isinstance(value, nn.Parameter)
        if not is_activation or not (self._in_arguments or value.grad_fn is not None):
            return super()._entry_for(name, value)
        if entries.has_plain_memory(torch_internals.local(value)) and not value.is_inference():
            self.inputs[id(value)] = watched = SavedInput(value)
            if self._copy_inputs_to:
                watched.copy = _copy_of_input(value, on_host=self._copy_inputs_to == "host")
        return None


def _should_restore(entry: entries.Entry) -> bool:
    """Shared state is restored only if the call drew from it or left tensors in it: other threads may use it."""
    if isinstance(entry, entries.GeneratorState):
        return any(entry.changes())
    if not isinstance(entry, entries.Attributes | entries.ContainerItems):
        return False
    return any(issubclass(type(member), torch.Tensor) for member in _held_by(entry.current()))


def _held_by(entry: entries.Entry) -> Iterable[Any]:
    if isinstance(entry, entries.Attributes):
        return entry.saved.values()
    return entry.saved if isinstance(entry, entries.ContainerItems) else ()


@functools.lru_cache(maxsize=1024)
def _shared_slots(kind: type) -> list[Slot]:
    """A class's own values, and the globals that its methods and their callees use."""
    code = types.FunctionType | staticmethod | classmethod
    found = crawl([kind], lambda value: references(value) if value is kind or issubclass(type(value), code) else ())
    return [each.slot for _, each in found if each.slot and not issubclass(type(each.value), code | type)]


def _copy_of_input(tensor: torch.Tensor, on_host: bool) -> torch.Tensor:
    version = torch_internals.version_of(tensor)
    known_version, reference = _input_copies.get(tensor, (None, None))
    kept = reference() if known_version == version else None
    if kept is None:
        kept = _on_host(tensor.detach()) if on_host and type(tensor) is torch.Tensor else tensor.detach().clone()
        _input_copies[tensor] = version, weakref.ref(kept)
    return kept


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Outside torch's allocator. Only the first step makes these copies, so they are no part of a step's memory."""
    if not tensor.numel():
        return tensor.clone()
    strides = torch.empty_like(tensor, device="meta").stride()
    return (
        torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
    )
