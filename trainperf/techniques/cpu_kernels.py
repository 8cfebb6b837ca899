"""Put Python functions in place of torch's CPU kernels.

They run below autograd, autocast and every hook, so the graph, the saved tensors and the modules stay as they are.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainperf._utils.patch import Undo, undo_all, undoing
from trainperf._utils.torch_internals.kernels import without_torch_function
from trainperf.errors import NoEffect

if TYPE_CHECKING:
    from trainperf.core.run import Run

Kernel = Callable[..., Any]
# By operator. The last kernel is in force, and None stands for torch's own.
_kernels: dict[str, list[Kernel | None]] = defaultdict(list)
_libraries: dict[str, Any] = {}


@dataclass
class Savings:
    """Estimated from shapes and counted in multiplications, so that no decision depends on a clock."""

    cost_of_call: float  # for the detour through Python, which the calls that gain nothing pay too
    calls: int = 0
    faster_calls: int = 0
    saved: float = 0

    def add(self, saved: float) -> None:
        self.faster_calls += 1
        self.saved += saved


def require_eager_cpu(run: Run) -> None:
    if run.device.type != "cpu":
        raise NoEffect("it is for training on a CPU")
    if run.settings.compile != "none":
        raise NoEffect("the compiler chooses its own kernels")


def apply_kernels(run: Run, key: str, kernels: Mapping[str, Kernel], savings: Savings, what: str, waste: str) -> Undo:
    """Use the kernels under the guard. They are removed after the first update if they cost more than they save."""
    remove = replace_kernels({name: _counted(kernel, savings) for name, kernel in kernels.items()})
    is_decided = False

    def decide(*_: Any) -> None:
        nonlocal is_decided
        if is_decided or not savings.calls:
            return
        is_decided = True
        if savings.saved > savings.calls * savings.cost_of_call * torch.get_num_threads():
            run.ledger.waste[key] = f"{savings.faster_calls / savings.calls:.0%} of the {what} {waste}"
        else:
            remove()
            run.ledger.skip(key, f"too few of the {what} are large and in fp32")

    run.guard.compare(key, lambda: undoing(replace_kernels(dict.fromkeys(kernels))))
    return undo_all([remove, register_optimizer_step_post_hook(torch.compiler.disable(decide)).remove])


def _counted(kernel: Kernel, savings: Savings) -> Kernel:
    @torch.compiler.disable  # the project may compile the code around the operator
    def counted(*args: Any, **kwargs: Any) -> Any:
        savings.calls += 1
        with without_torch_function():  # subclasses and modes have seen this call already
            return kernel(*args, **kwargs)

    return counted


def replace_kernels(kernels: Mapping[str, Kernel | None]) -> Undo:
    def register(name: str) -> None:
        _libraries.pop(name, None)  # which removes its kernel
        if _kernels[name] and (kernel := _kernels[name][-1]):
            library = _libraries[name] = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
                library.impl(name, kernel, "CPU")

    def push(name: str) -> Undo:
        def pop() -> None:
            stack = _kernels[name]
            del stack[max(place for place, kernel in enumerate(stack) if kernel is kernels[name])]
            register(name)

        _kernels[name].append(kernels[name])
        try:
            register(name)
        except RuntimeError:
            _kernels[name].pop()
            raise NoEffect(f"another library has replaced the CPU kernel of aten::{name}") from None
        return pop

    return undo_all(map(push, kernels))
