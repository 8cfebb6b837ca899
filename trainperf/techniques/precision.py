"""Number formats: which one suits a device, TF32, and int8 for inference."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils import machine
from trainperf._utils.patch import Undo, undoing, wrap
from trainperf._utils.torch_internals import allows_tf32
from trainperf.errors import NoEffect, Unsupported
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.settings import Settings
from trainperf.techniques.attention import fp32_backward_on_cpu

if TYPE_CHECKING:
    from trainperf.core.run import Run

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(ledger: Ledger, device: torch.device) -> str | None:
    """Settle and record the setting, if it is given. The framework then has to autocast to it."""
    if "precision" not in ledger.asked.given():
        return None
    precision = best_precision(device) if ledger.asked.precision == "auto" else ledger.asked.precision
    ledger.record(precision=precision)
    if precision in AUTOCAST_DTYPES and not has_hardware(precision, device):
        ledger.note(NoteKind.EMULATED, f"{precision} is emulated: this device has no {precision} instructions.")
    return precision


def is_strict(settings: Settings) -> bool:
    """Whether the precision ends once its rounding matters. One that the user has named stays."""
    return settings.guard == "strict" or settings.precision == "auto"


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, AUTOCAST_DTYPES.get(precision), enabled=precision in AUTOCAST_DTYPES)


def apply_precision(run: Run) -> None:
    """All but autocast, which is the framework's to enter."""
    ledger, given = run.ledger, run.settings.given().get("precision")
    if given == "int8":
        run.apply("precision", int8, run.model)
    elif given in ("bf16", "auto") and run.device.type == "cpu":
        run.undo.callback(fp32_backward_on_cpu())
    elif given == "tf32":
        own = allows_tf32()
        run.apply("precision", tf32, run.device)
        if ledger.applied.precision == "tf32" and not own:
            run.guard.compare("precision", lambda: undoing(no_tf32()))
    elif given == "fp32" and allows_tf32():
        ledger.note_overriding("precision", "tf32")
        run.undo.callback(no_tf32())
    elif ledger.applied.precision == "fp32" and allows_tf32() and has_hardware("tf32", run.device):
        ledger.record(precision="tf32")


def allow_numpy_of_bf16() -> Undo:
    """NumPy has no bf16, so code that was written for fp32 gets fp32. A hook that failed could not be run again."""
    undo = contextlib.ExitStack()

    @wrap(undo, torch.Tensor, "numpy")
    def numpy(original: Any, tensor: torch.Tensor, **options: Any) -> Any:
        return original(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, **options)

    return undo.close


def has_hardware(precision: str, device: torch.device) -> bool:
    """Whether `bf16`, `fp16` or `tf32` runs on dedicated instructions, and is not emulated."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= ((7, 0) if precision == "fp16" else (8, 0))
    return device.type == "cpu" and precision != "tf32" and machine.cpu_supports(precision)


def best_precision(device: torch.device) -> str:
    if has_hardware("bf16", device):
        return "bf16"
    return "fp16" if device.type == "cuda" and has_hardware("fp16", device) else "fp32"


def tf32(device: torch.device) -> Undo:
    if not has_hardware("tf32", device):
        raise NoEffect("TF32 needs an NVIDIA GPU, Ampere or later")
    return _matmul_precision("high")


def no_tf32() -> Undo:
    """Back to PyTorch's default, in which only convolutions use TF32."""
    return _matmul_precision("highest")


def _matmul_precision(precision: str) -> Undo:
    # Not set through the newer `fp32_precision`: that breaks the getter below, which Lightning calls.
    undo: Undo
    try:
        undo = functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    except RuntimeError:  # the project has used the newer switch
        matmul = torch.backends.cuda.matmul
        undo = functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    torch.set_float32_matmul_precision(precision)
    return undo


def int8(model: nn.Module) -> None:
    """Quantise the weights and activations of linear layers. There is no way back."""
    try:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    except ImportError:
        raise Unsupported("precision=int8 needs torchao. Install trainperf's `int8` extra.") from None
    if not any(type(module) is nn.Linear for module in model.modules()):
        raise NoEffect("torchao quantises linear layers, and the model has none")
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
