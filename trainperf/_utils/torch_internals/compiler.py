"""The compiler and the profiler."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from trainperf._utils.torch_internals.version import TORCH

# Like `torch.compiler.disable`, but it imports the compiler at the first call and not where it decorates.
never_compiled = torch._disable_dynamo


def hide_from_compiler(function: types.FunctionType) -> None:
    """For a function that the interpreter itself calls, and often: a wrapper would cost too much."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def multiply_recompile_limit(factor: int) -> Callable[[], None]:
    """Past this many graphs for one function, torch runs new cases uncompiled. Returns the way back."""
    from torch._dynamo import config

    name = "recompile_limit" if TORCH >= (2, 7) else "cache_size_limit"
    before = getattr(config, name)
    setattr(config, name, before * factor)
    return lambda: setattr(config, name, before)


# Under `suppress_errors`, it warns of each function that failed to compile, and which runs uncompiled instead.
COMPILE_FAILURE_LOGGER = "torch._dynamo.convert_frame"


def careful_compiler_options() -> list[tuple[Any, str, bool]]:
    """Each is a config module, an option and its value."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    fails_at_limit = getattr(dynamo, "fail_on_recompile_limit_hit" if TORCH >= (2, 7) else "fail_on_cache_limit_hit")
    return [
        # Notice a hook that is added later: https://github.com/pytorch/pytorch/issues/117758
        (dynamo, "skip_nnmodule_hook_guards", False),
        # And weights that are tied or frozen later.
        (dynamo, "skip_no_tensor_aliasing_guards_on_parameters", False),
        (dynamo, "suppress_errors", not fails_at_limit),  # torch refuses both at once
        # Compile the backward pass with the forward pass, while there is still time to fall back.
        (autograd, "force_non_lazy_backward_lowering", True),
        (autograd, "donated_buffer", False),  # a later step may pass `retain_graph=True`
    ]


def eager_random_numbers() -> Any:
    """A context in which code is compiled to draw the random numbers that it would draw uncompiled."""
    from torch._inductor import config

    return config.patch(fallback_random=True)


def compile_mode_of(function: Any) -> str | None:
    """The mode of a function that torch.compile returned, or None for any other object."""
    attributes = vars(function) if isinstance(function, types.FunctionType) else {}
    if "get_compiler_config" not in attributes:
        return None
    config = attributes["get_compiler_config"]() or {}  # only the default backend has one
    if config.get("max_autotune"):
        return "max-autotune"
    return "reduce-overhead" if config.get("triton.cudagraphs") else "default"


def allocation_events(results: Any, device: torch.device) -> list[tuple[int, int, int]]:
    """From a profile's `kineto_results`: each allocation's time in ns, address and bytes. A free has negative bytes."""
    events, waiting = [], list(results.experimental_event_tree())
    while waiting:
        event = waiting.pop()
        waiting += event.children
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device.type == device.type:
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return sorted(events)


def dynamo_counters() -> dict[str, Any]:
    """torch.compile's counts of frames and graph breaks. Empty until it is imported, which takes seconds."""
    return sys.modules["torch._dynamo.utils"].counters if "torch._dynamo.utils" in sys.modules else {}


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


def is_under_compile() -> bool:
    """Whether a compiled function is calling this code, between two of its graphs."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "get_eval_frame_callback"):
        return frames.get_eval_frame_callback() is not None
    frames.set_eval_frame(callback := frames.set_eval_frame(None))
    return callback is not None
