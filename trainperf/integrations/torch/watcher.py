"""Notice that a script trains, from torch's own optimizers, loaders, module calls and backward passes.

It is in every process that imports torch, so it loads the rest of trainperf only once a training begins.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from trainperf._utils import torch_internals
from trainperf._utils.patch import Decorator, override_until_replaced, wrap
from trainperf.bootstrap.imports import import_or_exit, when_imported, when_lightning_is_imported
from trainperf.integrations import accelerate, fabric, huggingface

if TYPE_CHECKING:
    from trainperf.integrations.torch.loop import Loop
    from trainperf.integrations.torch.training import Training


def watch(on_begin: Callable[[Loop], object]) -> Watcher:
    """`on_begin` is called once, before the first training batch is loaded. It must call `loop.configure`."""
    return Watcher(on_begin)


class Watcher:
    def __init__(self, on_begin: Callable[[Loop], object]) -> None:
        self.loop: Loop | None = None
        self.training: Training | None = None
        self.is_paused = False  # while trainperf itself works, a batch is loaded, or Lightning runs
        self.in_call = False  # of a model, or of `backward`
        self.trainer: Any = None  # Hugging Face's, while it trains
        self.scaler: Any = None
        self.import_seconds = 0.0  # of trainperf itself, when the training began
        self.undo, self._call_patches = ExitStack(), ExitStack()
        self._on_begin, self._optimizers = on_begin, list[weakref.ref[Optimizer]]()
        self._weights, self._in_eval_mode = set[int](), set[int]()  # both are of weights, by id
        self._thread: int | None = None  # the one that trains
        self._optimizer_thread: int | None = None
        self._expects_training = self._is_closed = self._in_backward = False
        self._scaled: tuple[Any, Any] = (None, None)
        self._hook_steps = functools.cache(self._install_step_hooks)
        self.undo.callback(self._call_patches.close)
        self.wrap(Optimizer, "__init__")(self._make_optimizer)
        self.wrap(DataLoader, "__iter__")(self._iterate)
        when_lightning_is_imported(self._leave_alone)
        when_imported(
            "transformers.trainer", lambda module: None if self._is_closed else huggingface.patch(self, module)
        )

    def close(self) -> None:
        """Take back every patch, and the settings."""
        self._is_closed = self.is_paused = True
        if self.training:
            self.training.run.undo.close()
        self.training = None
        self.undo.close()

    @property
    def is_listening(self) -> bool:
        return not self.is_paused and self._thread in (None, get_ident())

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that are alive, the oldest first."""
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def framework(self) -> str:
        if self.trainer is not None:
            return "huggingface"
        return "accelerate" if accelerate.is_in_use() else "fabric" if fabric.is_in_use() else "torch"

    @property
    def is_in_train_mode(self) -> bool:
        """False once the script has called `eval()` on every layer that the newest optimizer trains."""
        groups = (group for optimizer in self.optimizers[-1:] for group in optimizer.param_groups)
        return any(each.requires_grad and id(each) not in self._in_eval_mode for g in groups for each in g["params"])

    def find_weights(self) -> None:
        """A script may add groups to an optimizer after making it, and Accelerate may swap their weights."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        self._weights = {id(weight) for group in groups for weight in group["params"]}

    def is_trained(self, weight: torch.Tensor) -> bool:
        return weight.requires_grad and id(weight) in self._weights

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before or self._is_closed

    def current(self) -> Training | None:
        """The training that is under way. One begins here if an optimizer is waiting for it."""
        if self._expects_training and not self.training:
            self._expects_training, self._thread = False, get_ident()
            self.find_weights()
            with self.paused():
                if self.loop:
                    self.loop.start_training()
                else:
                    began = time.monotonic()
                    with import_or_exit("trainperf._utils.rng").preserve_rng():  # importing a library can draw numbers
                        self.loop = import_or_exit("trainperf.integrations.torch.loop").Loop(self)
                    self.import_seconds = time.monotonic() - began
                    self._on_begin(self.loop)
            if not self.training:
                self.close()
        return self.training

    def wrap(self, owner: Any, name: str) -> Decorator:
        """Until `close`. If the script has wrapped it again by then, ours stays, and passes each call on."""

        def install(wrapper: Callable[..., Any]) -> None:
            wrap(undo := ExitStack(), owner, name)(wrapper)
            ours = vars(owner)[name]
            self.undo.callback(lambda: undo.close() if vars(owner).get(name) is ours else None)

        return install

    def see_calls(self, methods: set[tuple[type, str]]) -> None:
        """From now on, report the outermost calls of these methods and no others."""
        self._call_patches.close()
        originals = {(kind, name): getattr(kind, name) for kind, name in methods}
        for (kind, name), original in originals.items():
            self._call_patches.callback(override_until_replaced(kind, name, self._reporting(original, name)))

    def call(self, module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`function(*args, **kwargs)`, which is the method `name` of the module, or a step function around it."""
        is_traced = torch_internals.is_under_compile() or torch.jit.is_tracing()
        is_ready = self.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
        if self.in_call or is_traced or not (is_ready and self.is_listening and (training := self.current())):
            return function(*args, **kwargs)
        return training.call(module, name, function, args, kwargs)

    def _reporting(self, original: Any, name: str) -> Any:
        @functools.wraps(original)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            if self.in_call or self.is_paused:
                if self.training and self._in_backward:
                    self.training.parts.note_recomputed(module)
                return original(module, *args, **kwargs)
            return self.call(module, name, functools.partial(original, module), args, kwargs)

        torch_internals.hide_from_compiler(method)  # type: ignore[arg-type]
        return method

    def _leave_alone(self, lightning: Any) -> None:
        def run(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self.loop and self.is_listening:  # the script has built a LightningModule's optimizer itself
                self.loop.finish()
            self._expects_training = False
            self.see_calls(set())
            with self.paused():
                return original(*args, **kwargs)

        for name in () if self._is_closed else ("fit", "validate", "test", "predict"):
            # For good, since others may have wrapped it again by the time that this watcher closes.
            wrap(None, lightning.Trainer, name)(run)

    def _make_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self.is_listening and not self.in_call:
            self._expect(optimizer)

    def _expect(self, optimizer: Optimizer) -> None:
        if not any(isinstance(weight, nn.Parameter) for group in optimizer.param_groups for weight in group["params"]):
            return  # it optimizes an input or a latent code
        if self.loop and self.training and self.training.is_followed_by(optimizer):
            self.loop.finish()
        self._optimizer_thread = get_ident()
        self._optimizers = [weakref.ref(each) for each in self.optimizers if each is not optimizer]
        self._optimizers.append(weakref.ref(optimizer))
        self.find_weights()
        if not self.training:
            self._expects_training = True
            self._in_eval_mode.clear()
            self._hook_steps()
            self.see_calls({(nn.Module, "__call__")})

    def _install_step_hooks(self) -> None:
        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and self.is_listening:
                if self.training:
                    self.training.before_update(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))
                elif not self._expects_training:  # it goes on after its training was taken for finished
                    self._expect(optimizer)

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self.training and self.is_listening:
                self.training.after_update(optimizer)

        self.undo.enter_context(register_optimizer_step_pre_hook(before_step))
        self.undo.enter_context(register_optimizer_step_post_hook(after_step))
        uncompiled = torch_internals.never_compiled(functools.partial(self._backward))

        @self.wrap(torch.autograd, "backward")
        def backward(*args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_compiling() or torch_internals.is_under_compile()
            return (uncompiled if is_traced else self._backward)(*args, **kwargs)

        self.wrap(torch.amp.GradScaler, "scale")(self._scale)

        @self.wrap(torch.amp.GradScaler, "step")
        def step_or_skip(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, optimizer, *args, **kwargs)
            if self.training and self.is_listening:
                self.training.after_update(optimizer, may_be_skipped=True)
            return result

        @self.wrap(nn.Module, "train")
        def train(original: Any, module: nn.Module, mode: bool = True) -> Any:
            if not torch.compiler.is_compiling() and not self.in_call:
                weights = map(id, torch_internals.tables_of(module)[0].values())
                self._in_eval_mode.difference_update(weights) if mode else self._in_eval_mode.update(weights)
            return original(module, mode)

    def _iterate(self, original: Any, loader: DataLoader[Any]) -> Any:
        is_heard = self.is_listening and (self.training or self._optimizer_thread == get_ident())  # no prefetcher's
        if is_heard and not self.in_call and (training := self.current()):
            return training.passes.start(loader, original)
        if not is_heard:
            return original(loader)
        with self.paused():  # so are the workers, for good
            return original(loader)

    def _scale(self, original: Any, scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if not torch.compiler.is_compiling() and scaler.is_enabled() and self.is_listening:
            self.scaler, self._scaled = scaler, (scaled, loss)
        return scaled

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((training := self.training) and self.is_listening) or self._in_backward:
            return original(tensors, *args, **kwargs)
        (scaled, unscaled), self._scaled = self._scaled, (None, None)
        training.before_backward(tensors, unscaled if tensors is scaled else tensors)
        before, self.in_call, self._in_backward = self.in_call, True, True
        try:
            return original(tensors, *args, **kwargs)
        except RuntimeError as error:
            training.steps.explain(error)
            raise
        finally:
            self.in_call, self._in_backward = before, False
