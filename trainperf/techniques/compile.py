"""torch.compile, in place, so that parameter names stay."""

import torch
from torch import nn

from trainperf.techniques.blocks import parts
from trainperf.techniques.undo import Undo, override, together


def compile_model(model: nn.Module, mode: str, blocks: list[nn.Module] | None = None) -> Undo:
    """Compile `blocks` if given. Otherwise the model, and its parts for steps that call them directly."""
    targets = blocks or [model, *parts(model)]
    return together([override(m, "_compiled_call_impl", torch.compile(m._call_impl, mode=mode)) for m in targets])


def stop_compiling() -> None:
    """From now on, run what would need compiling again, such as a short last batch, as it is. For short trials."""
    torch.compiler.set_stance("eager_on_recompile")
