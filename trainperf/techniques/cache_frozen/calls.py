"""A call of a frozen layer that has been put off, and the tensors that stand for its outputs."""

from __future__ import annotations

import contextlib
import enum
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainperf._utils import torch_internals
from trainperf._utils.intercept import as_written
from trainperf._utils.lazy_tensor import LazyTensor
from trainperf._utils.snapshot_entries import has_plain_memory
from trainperf._utils.torch_internals import tensor_without_memory
from trainperf._utils.tree import children, tree_map, walk
from trainperf.techniques.cache_frozen.state import LayerState

_CONSTANTS = (bool, int, str, type(None), torch.dtype, torch.device, enum.Enum)
_CONTAINERS = (tuple, list, dict, UserDict)
_SIZES_FOR_A_RULE, _MAX_SHAPES = 3, 1024


class Structure(NamedTuple):
    """Arguments or outputs without their tensors."""

    template: Any
    description: tuple[Any, ...] | None  # equal for equal structures. None if it holds what cannot be compared

    def fill(self, tensors: Sequence[Any]) -> Any:
        waiting = iter(tensors)
        return tree_map(self.template, torch.Tensor, lambda _: next(waiting))


def take_apart(tree: Any, is_output: bool) -> tuple[Structure, list[torch.Tensor]]:
    """A layer may change an object that it is given, and a float that it returns most likely comes from the data."""
    tensors: dict[int, torch.Tensor] = {}
    parts: list[Any] = []
    for node in walk(tree):
        if isinstance(node, torch.Tensor):
            is_plain = type(node) in (torch.Tensor, torch.nn.Parameter) and has_plain_memory(node)
            tensors.setdefault(id(node), node)
            parts.append(list(tensors).index(id(node)) if isinstance(node, LazyTensor) or is_plain else None)
        elif isinstance(node, _CONSTANTS) or (type(node) is float and not is_output):
            parts.append((type(node), node))
        elif ((members := children(node)) and is_output) or isinstance(node, _CONTAINERS):
            is_long = len(members) > 1000  # `walk` may leave its members out
            parts.append(None if is_long else (type(node), *members))
        else:
            parts.append(None)
    template = tree_map(tree, torch.Tensor, lambda _: torch.empty(0))
    return Structure(template, None if None in parts else tuple(parts)), list(tensors.values())


class TensorForm(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the dimensions in memory
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorForm:
        order = sorted(range(tensor.dim()), key=lambda dim: 0 if tensor.is_contiguous() else -tensor.stride()[dim])
        return cls(tuple(tensor.shape), tuple(order), tensor.dtype, tensor.device, tensor.requires_grad)

    def empty(self, device: torch.device | str, **options: Any) -> torch.Tensor:
        memory = torch.empty([self.shape[dim] for dim in self.order], dtype=self.dtype, device=device, **options)
        return memory.permute([self.order.index(dim) for dim in range(len(self.order))]).detach()


class OutputForm(NamedTuple):
    """What a call gives, apart from the values."""

    structure: Structure
    tensors: list[TensorForm]
    flops: int


class Refusal(NamedTuple):
    reason: str  # follows the layer's name
    hides_inner_layers: bool = True  # False where those may still be worth a try
    is_minor: bool = False  # any other reason says more to the user
    changes_buffers: bool = False


@dataclass(eq=False)
class Signature:
    """What is known of the calls that a layer gets in one state, with arguments of one structure."""

    layer: Any
    state: LayerState
    needed: set[int] = field(default_factory=set)  # the outputs that something other than a frozen layer has read
    overwrites: tuple[int, int] | None = None  # as ReLU(inplace=True) does: an input, and the output that it becomes
    refusal: Refusal | None = None
    _outcomes: dict[tuple[int, ...], OutputForm] = field(default_factory=dict)  # by the sizes of the inputs

    def learn(self, sizes: tuple[int, ...], outcome: OutputForm) -> None:
        if len(self._outcomes) < _MAX_SHAPES:
            self._outcomes[sizes] = outcome

    def predict(self, sizes: tuple[int, ...]) -> OutputForm | None:
        """For new sizes, only if each size of an output has so far been constant, or that of an input."""
        if sizes in self._outcomes or len(self._outcomes) < _SIZES_FOR_A_RULE:
            return self._outcomes.get(sizes)
        inputs, outcomes = list(zip(*self._outcomes, strict=True)), list(self._outcomes.values())
        follows: dict[tuple[int, ...], int] = {}
        for seen, size in zip(inputs, sizes, strict=True):
            if follows.setdefault(seen, size) != size or (size not in seen and len(set(seen)) < _SIZES_FOR_A_RULE):
                return None
        if len({(each.structure.description, *(len(t.shape) for t in each.tensors)) for each in outcomes}) > 1:
            return None
        tensors = []
        for forms in zip(*(each.tensors for each in outcomes), strict=True):
            columns = zip(*(form.shape for form in forms), strict=True)
            shape = tuple(seen[0] if len(set(seen)) == 1 else follows.get(seen, -1) for seen in columns)
            if -1 in shape:
                return None
            tensors.append(forms[0]._replace(shape=shape))
        return outcomes[0]._replace(tensors=tensors)


class ChainInput:
    """An input that no frozen layer has made."""

    def __init__(self, given: torch.Tensor) -> None:
        self.given, self.version, self.is_mask = given, torch_internals.version_of(given), False
        self.tensor, self._is_own = given.value() if isinstance(given, LazyTensor) else given, False

    def keep(self) -> None:
        """The caller may change its tensor before the call is made."""
        if not self._is_own:
            self.tensor, self._is_own = self.tensor.clone(), True


class Link(NamedTuple):
    call: FrozenCall
    output: int


class Modes(NamedTuple):
    is_inference: bool
    has_grad: bool
    device: str
    autocast: torch.dtype | None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        autocast = torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(self.has_grad), autocast:
            yield


class FrozenCall:
    outcome: OutputForm

    def __init__(
        self,
        signature: Signature,
        forward: Callable[..., Any],
        arguments: Structure,
        inputs: list[ChainInput | Link],
        modes: Modes,
    ) -> None:
        self.signature, self.forward, self.arguments, self.inputs = signature, forward, arguments, inputs
        self.outputs: list[torch.Tensor] | None = None  # if they have been computed, and not yet passed on
        earlier = (call for each in inputs if isinstance(each, Link) for call in each.call.chain())
        self.earlier = list(dict.fromkeys(earlier))
        self.modes = modes

    def chain(self) -> list[FrozenCall]:
        return [*self.earlier, self]

    def roots(self) -> list[ChainInput]:
        return list(
            dict.fromkeys(each for call in self.chain() for each in call.inputs if isinstance(each, ChainInput))
        )

    def compute(self) -> list[torch.Tensor]:
        if self.outputs is None:
            self.outputs = [each.detach() for each in self.run()[1]]
        return self.outputs

    def run(self, given: dict[ChainInput, torch.Tensor] | None = None) -> tuple[Structure, list[torch.Tensor]]:
        """Make the calls of the chain, perhaps on other inputs. An output is freed once it has been used."""
        chain, values = self.chain(), dict[FrozenCall, list[torch.Tensor]]()
        last_use = {each.call: call for call in chain for each in call.inputs if isinstance(each, Link)}
        for call in chain:
            inputs = [
                values[each.call][each.output] if isinstance(each, Link) else given[each] if given else each.tensor
                for each in call.inputs
            ]
            values = {made: tensors for made, tensors in values.items() if last_use[made] is not call}
            with call.modes.restored(), call.signature.state.restored(), as_written():
                if overwrites := call.signature.overwrites:
                    inputs[overwrites[0]] = inputs[overwrites[0]].clone()
                args, kwargs = call.arguments.fill(inputs)
                structure, outputs = take_apart(call.forward(*args, **kwargs), is_output=True)
                values[call] = [each.value() if isinstance(each, LazyTensor) else each for each in outputs]
        return structure, values[self]


def current_modes(device: str) -> Modes:
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return Modes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device, dtype)


class FrozenOutput(LazyTensor):
    """An output that so far only other frozen layers have used. Once one is read, its layer returns plain ones."""

    def __new__(cls, link: Link, fetch: Callable[[Link], torch.Tensor]) -> Any:
        form = link.call.outcome.tensors[link.output]
        return tensor_without_memory(cls, form.empty("meta"), form.dtype, form.device)

    def __init__(self, link: Link, fetch: Callable[[Link], torch.Tensor]) -> None:
        self.source: Link | torch.Tensor = link
        self._fetch = fetch

    def value(self, is_shared: bool = False) -> torch.Tensor:
        if isinstance(link := self.source, Link):
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                memory = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device)
                self.source = memory.copy_(self._fetch(link))
        return self.source  # type: ignore[return-value]


class LateBackward(torch.autograd.Function):
    """For layers that no optimizer holds. If a gradient does come back to their outputs, they are run again for it."""

    @staticmethod
    def forward(
        ctx: Any, call: FrozenCall, outputs: list[torch.Tensor], notify: Callable[[], None], *weights: Any
    ) -> Any:
        ctx.call, ctx.notify, ctx.weights = call, notify, weights
        ctx.set_materialize_grads(False)
        outputs = [each.detach() for each in outputs]
        forms = zip(outputs, call.outcome.tensors, strict=True)
        ctx.mark_non_differentiable(*(each for each, form in forms if not form.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        ctx.notify()
        pairs = [pair for pair in zip(ctx.call.run()[1], gradients, strict=True) if pair[1] is not None]
        if not pairs:
            return (None,) * (3 + len(ctx.weights))
        outputs, given = zip(*pairs, strict=True)
        options: Any = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        return None, None, None, *torch.autograd.grad(outputs, ctx.weights, given, **options)
