"""The hook in a command that was started for trials: the script runs up to where its training begins, and parks there.

That is its first `Trainer.fit`, the start of any other training loop, or a launcher's start of its ranks.
This is loaded before the script's first line, so it imports no library.
"""

import functools
import inspect
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from trainperf import bootstrap
from trainperf._utils import pauses, versions
from trainperf._utils.patch import wrap
from trainperf.bootstrap import plan
from trainperf.bootstrap.imports import import_or_exit, when_imported, when_lightning_is_imported
from trainperf.bootstrap.startup import HOOKED_FILE, end_command, refuse
from trainperf.worker import rank_readers
from trainperf.worker.cpu_fallback import install_cpu_fallback
from trainperf.worker.seeds import shift_seeds

# Set for a script that has turned out to train its LightningModule in a loop of its own.
_OWN_LOOP_VARIABLE = "TRAINPERF_OWN_LOOP"
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")


def install(folder: str, seed: int, is_rank: bool, local_rank: str | None) -> None:
    """`local_rank` is that variable as it was when the command was started."""
    Path(folder, HOOKED_FILE).touch()
    shift_seeds(seed)
    rank_readers.watch_environment(os.environ)
    hook = _Hook(Path(folder), is_rank, local_rank)
    when_lightning_is_imported(hook.patch_lightning)
    when_imported("torch", hook.watch_loops)
    for name in _FABRIC_PACKAGES:
        when_imported(f"{name}.plugins.environments.mpi", _skip_needless_mpi)
    if not is_rank:
        when_imported("torch.distributed.launcher.api", hook.patch_torchrun)
        for name in _FABRIC_PACKAGES:
            when_imported(name, hook.patch_fabric)


def _skip_needless_mpi(module: Any) -> None:
    """Wherever mpi4py is installed, Lightning starts MPI only to count its ranks. After that, nothing can be forked."""
    if os.environ.keys().isdisjoint(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")):
        module.MPIEnvironment.detect = staticmethod(lambda: False)


class _Hook:
    def __init__(self, folder: Path, is_rank: bool, local_rank: str | None) -> None:
        self.folder, self.is_rank, self.local_rank, self.cwd = folder, is_rank, local_rank, os.getcwd()
        # While this is not empty, a fit is a tuner's, a callback's or a trial's, and not the workload.
        self.within: list[Any] = []
        self.packages: list[Any] = []  # of Lightning
        # Of the real command, which would not have loaded this hook.
        self.started = float(os.environ[plan.STARTED_VARIABLE]) + time.monotonic() - bootstrap.LOADED

    def patch_lightning(self, package: Any) -> None:
        if reason := versions.why_lightning_is_too_old(package):  # the script may only import it, and train without it
            wrap(None, package.Trainer, "fit")(lambda *args, **kwargs: self._refuse(f"{reason}."))
            return
        self.packages.append(package)
        install_cpu_fallback(package)
        rank_readers.watch_trainers(package)

        def let_pass(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
            self.within.append(owner)
            try:
                return original(owner, *args, **kwargs)
            finally:
                self.within.remove(owner)

        for name in ("validate", "test", "predict"):
            wrap(None, package.Trainer, name)(let_pass)
        for name in ("lr_find", "scale_batch_size"):
            wrap(None, package.tuner.Tuner, name)(let_pass)

        @wrap(None, package.Trainer, "fit")
        def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if self.within:
                return original(trainer, *args, **kwargs)
            arguments = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
            del arguments["self"]
            if os.environ.get("LOCAL_RANK", "0") not in ("0", self.local_rank):
                while True:  # Lightning started this rank for a validation before `fit`. Only the first serves trials.
                    signal.pause()
            self.stop_watching()
            self._park("lightning.parked", "ParkedFit", trainer, arguments, not self.is_rank)

    def watch_loops(self, _: Any) -> None:
        began = pauses.clock()
        self.stop_watching = import_or_exit("trainperf.integrations.torch.watcher").watch(self._begin_loop).close
        self.started += pauses.clock() - began

    def _begin_loop(self, loop: Any) -> None:
        import torch

        if not self.is_rank and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            self._refuse(str(plan.launcher_refusal("the script itself")))
        if not self._expects_fit():
            self._park("loop.worker", "ParkedLoop", loop)
            return
        # It has only looked at a batch or an output, unless a step follows.
        hooks = sys.modules["torch.optim.optimizer"]
        self.stop_watching = hooks.register_optimizer_step_pre_hook(self._start_again_with_own_loop).remove

    def _expects_fit(self) -> bool:
        kinds = (kind for package in self.packages for kind in package.LightningModule.__subclasses__())
        is_defined = any(kind.__module__.partition(".")[0] not in ("lightning", "pytorch_lightning") for kind in kinds)
        return is_defined and _OWN_LOOP_VARIABLE not in os.environ

    def _start_again_with_own_loop(self, optimizer: Any, *_: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        # A step without gradients only quietens a scheduler's warning.
        if not self.within and any(weight.grad is not None for weight in weights):
            os.chdir(self.cwd)
            restarted = {_OWN_LOOP_VARIABLE: "1", plan.STARTED_VARIABLE: str(pauses.clock())}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | restarted)

    def patch_torchrun(self, api: Any) -> None:
        """`accelerate launch` and `fabric run` come here too."""

        @wrap(None, api, "launch_agent")
        def launch(original: Any, config: Any, entrypoint: Any, args: list[Any], *rest: Any, **named: Any) -> Any:
            if self.within:
                return original(config, entrypoint, args, *rest, **named)
            if not isinstance(entrypoint, str):
                self._refuse(str(plan.launcher_refusal("a Python function")))
            self._park_launcher([entrypoint, *map(str, args)], config.nproc_per_node, config.max_nodes)

    def patch_fabric(self, package: Any) -> None:
        """It would start the script again for each further rank."""

        @wrap(None, package.Fabric, "launch")
        def launch(original: Any, fabric: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.within and fabric.world_size > 1:
                os.chdir(self.cwd)
                on_node = len(fabric.strategy.parallel_devices)
                self._park_launcher([sys.executable, *sys.orig_argv[1:]], on_node, fabric.world_size // on_node)
            return original(fabric, *args, **kwargs)

    def _park_launcher(self, command: list[str], on_node: int, nodes: int) -> None:
        self.stop_watching()
        self._park("targets.launcher", "ParkedLauncher", command, on_node, nodes)

    def _park(self, module: str, kind: str, *arguments: Any) -> None:
        """The class `kind` of `module` is given the arguments, and the seconds that the command has taken."""
        seconds = pauses.clock() - self.started
        del os.environ[plan.VARIABLE]  # a Python that a trial starts, such as a spawned loader worker, is no command
        self.within.append(self)
        with import_or_exit("trainperf._utils.rng").preserve_rng():  # importing a library can draw numbers
            parking, home = (import_or_exit(f"trainperf.worker.{name}") for name in ("parking", module))
        parking.park(self.folder, self.is_rank, functools.partial(getattr(home, kind), *arguments, seconds))

    def _refuse(self, reason: str) -> NoReturn:
        try:
            refuse(self.folder, reason)
        finally:
            end_command()
