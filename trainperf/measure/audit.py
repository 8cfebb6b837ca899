"""Watch one step operator by operator: FLOPs and bytes, layouts, and the lines that copy or wait for the device."""

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainperf._utils.torch_internals import Convolution, TorchDispatchMode
from trainperf._utils.tree import tensors_in
from trainperf.measure.flops import flops_of
from trainperf.measure.layout import describe_layout
from trainperf.measure.memory import logical_bytes
from trainperf.records.evidence import LayerLayout

MODULE_SCOPE = "module: "
_SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal")
_CHANNELS_LAST = ("NHWC", "NDHWC")
_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
# Below these lies no line of the step: the first compares states, and the second runs the step.
_OUR_WORK = ("trainperf._utils.snapshot_entries", "trainperf.core.replay")
# Tensor cores work on tiles of 8 half-precision numbers.
_ALIGNMENT = 8


def named_layers(model: nn.Module) -> dict[nn.Module, str]:
    return {layer: name or type(layer).__name__ for name, layer in model.named_modules()}


@contextlib.contextmanager
def module_scopes(model: nn.Module) -> Iterator[None]:
    """Name each module's forward pass for the profiler and, on CUDA, for Nsight."""
    open_scopes: list[contextlib.ExitStack] = []
    with contextlib.ExitStack() as hooks:
        for layer, name in named_layers(model).items():

            def enter(*_: Any, name: str = name) -> None:
                open_scopes.append(contextlib.ExitStack())
                open_scopes[-1].enter_context(scope(MODULE_SCOPE + name))

            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(lambda *_: open_scopes.pop().close(), always_call=True))
        yield


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    on_cuda = torch.cuda.is_initialized()
    with (
        torch.profiler.record_function(name),
        torch.cuda.nvtx.range("{}", name) if on_cuda else contextlib.nullcontext(),
    ):
        yield


def _is_framework(frame: Any) -> bool:
    """By the module's name and not its path, since a project's own folder may be called `lightning`."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in _LIGHTNING or module in _OUR_WORK


def _calling_line() -> str | None:
    """The innermost line of the model's own code, or None if only frameworks are on the stack."""
    frame: Any = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if _is_framework(frame):
            return None
        if not path.startswith(_NOT_THE_MODEL) or "/recipes/" in path:
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class OperatorAudit(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = named_layers(model)
        self.root = self.names[model]
        self.stack: list[str] = []
        # FLOPs and bytes moved, for each operator and for each module's own forward pass.
        self.operators: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.modules: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.layouts: list[LayerLayout] = []
        self.copy_lines: dict[str, str] = {}
        self.syncs: Counter[str] = Counter()
        self.progress_bar_lines: set[str] = set()

    def log(self, original: Any, *args: Any, **options: Any) -> Any:
        """Wraps `log` and `log_dict`. Lightning reads the bar's values after each batch, whatever its refresh rate."""
        is_shown = options.get("prog_bar") and options.get("on_step") is not False
        if is_shown and list(tensors_in([args, options])) and (line := _calling_line()):
            self.progress_bar_lines.add(line)
        return original(*args, **options)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer in self.names:
                hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: self.stack.append(self.names[m])))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        moved = 0 if func.is_view else sum(map(logical_bytes, tensors_in([args, output])))
        for totals in (self.operators[name], *(self.modules[module] for module in self.stack[-1:])):
            totals[0] += flops_of(name, args, output)
            totals[1] += moved
        leaves_device = name == "_to_copy" and not args[0].is_cpu and output.is_cpu
        if (name in _SYNCS or leaves_device) and (line := _calling_line()):
            self.syncs[line] += 1
        if (
            name == "clone"
            and _has_strides(output)
            and args[0].stride() != output.stride()
            and (line := _calling_line())
        ):
            self.copy_lines.setdefault((self.stack or [self.root])[-1], line)
        return output

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        name = self.stack.pop()
        first, last = (next((t for t in tensors_in(side) if t.dim() in (4, 5)), None) for side in (args, output))
        if first is None or last is None or not (_has_strides(first) and _has_strides(last)):
            return
        before, after = describe_layout(first).layout, describe_layout(last).layout
        # A permute only renames the dimensions. And a container is not to blame for what a layer inside it did.
        moved = first.untyped_storage().data_ptr() != last.untyped_storage().data_ptr()
        inner = any(row.lost and (name == self.root or row.module.startswith(f"{name}.")) for row in self.layouts)
        lost = before in _CHANNELS_LAST and after not in (*_CHANNELS_LAST, "both") and moved and not inner
        row = LayerLayout(
            module=name,
            type=type(layer).__name__,
            takes=before,
            returns=after,
            lost=lost,
            convolution=isinstance(layer, Convolution),
            bytes=last.numel() * last.element_size(),
        )
        self.layouts.append(row)


def _has_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def misaligned(model: nn.Module) -> list[dict[str, Any]]:
    """Layers with sizes that tensor cores must pad. An image's own 1 or 3 channels cannot be helped."""
    rows = []
    for layer, name in named_layers(model).items():
        keys = ("in_features", "out_features", "in_channels", "out_channels")
        sizes = {key: size for key in keys if isinstance(size := getattr(layer, key, None), int)}
        odd = {key: size for key, size in sizes.items() if size % _ALIGNMENT and (key != "in_channels" or size > 4)}
        if odd and not list(layer.children()):
            rows.append({"module": name, "sizes": ", ".join(f"{key}={size}" for key, size in odd.items())})
    return rows
