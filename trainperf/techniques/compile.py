"""torch.compile, in place, so that parameter names stay."""

from contextlib import ExitStack

import torch
from torch import nn

from trainperf._utils.patch import Undo, override, undo_all
from trainperf._utils.torch_internals import COMPILED_CALL, compile_mode_of, uncompiled_call
from trainperf.errors import Unsupported
from trainperf.techniques.blocks import parts

# The modes that record CUDA graphs, each with the nearest that does not.
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def compile_model(model: nn.Module, mode: str, blocks: list[nn.Module] | None = None) -> Undo:
    """Compile `blocks` if given. Otherwise the model, and its parts for steps that call them directly."""
    targets = blocks or [model, *parts(model)]
    return undo_all([override(m, COMPILED_CALL, torch.compile(uncompiled_call(m), mode=mode)) for m in targets])


def records_graphs(mode: str, device: torch.device) -> bool:
    return mode in WITHOUT_GRAPHS and device.type == "cuda"


def explain_overwritten_output(error: BaseException, mode: str) -> Unsupported | None:
    if "output of CUDAGraphs that has been overwritten" not in str(error):
        return None
    return Unsupported(
        f"compile={mode} replays CUDA graphs, which overwrite a tensor that the module keeps from one batch to the "
        "next. Clone that tensor, or use compile=default."
    )


def compile_mode(model: nn.Module) -> str:
    """The mode in which the project compiled the model, a part of it or one of their methods; `none` if it did not."""
    modules = list(model.modules())
    classes = dict.fromkeys(base for module in modules for base in type(module).__mro__)
    functions = (value for holder in (*modules, *classes) for value in vars(holder).values())
    return next(filter(None, map(compile_mode_of, functions)), "none")


def no_compiling() -> Undo:
    """Run all that the project compiled, or will compile, as it is written. Modules and their names stay."""
    stack = ExitStack()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack.close


def stop_compiling() -> None:
    """From now on, run what would need compiling again, such as a short last batch, as it is. For short trials."""
    torch.compiler.set_stance("eager_on_recompile")
