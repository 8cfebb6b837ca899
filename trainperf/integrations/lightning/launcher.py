"""Give a script for one device its added ranks for the length of one `fit`, `validate`, `test` or `predict`.

Lightning's launcher would run the whole script again in each rank, with other random numbers. Here the script's
process is rank 0. The others are copies of it that end with the call, and the Trainer is then on one device again.
"""

import contextlib
import dataclasses
import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainperf._utils import torch_internals
from trainperf._utils.patch import override
from trainperf._utils.rank_processes import RankProcesses
from trainperf._utils.rng import RNGState
from trainperf._utils.source import is_installed
from trainperf.bootstrap.shared_seed import pass_seed_on
from trainperf.core.scope import RANK_KEYS
from trainperf.errors import describe_error
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.integrations.lightning.sharding import ShardedStrategy, unshard

# What Lightning's own launcher and strategy set.
_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")
_RANK_WORDS = {"global_rank", "local_rank", "get_rank", "RANK", "LOCAL_RANK", "all_gather", "all_reduce", "broadcast"}


def launch_added_ranks(trainer: Any, own: Any, wanted: Placement) -> None:
    """`own` is the trainer's connector from before it was placed. Ranks that torchrun or Slurm start are left alone."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    is_external = environment is None or environment.creates_processes_externally
    has_own_ranks = own.strategy.world_size > 1 or len(getattr(own.strategy, "parallel_devices", ())) > 1
    if wanted.on_node == 1 or wanted.num_nodes > 1 or is_external or has_own_ranks:
        return
    if _caller_asks_for_rank():  # it expects to go on in every rank, so Lightning's launcher stays
        pass_seed_on()
    else:
        internals.set_launcher(trainer.strategy, AddedRanksLauncher(own, wanted))


def _caller_asks_for_rank() -> bool:
    """Whether the script's functions that are waiting for this call tell one rank from another."""
    callers = [frame.f_code for frame, _ in traceback.walk_stack(None) if not is_installed(frame.f_code.co_filename)]
    words = (word for code in callers for word in (*code.co_names, *code.co_consts) if type(word) is str)
    return not _RANK_WORDS.isdisjoint(words)


def use_own_devices(trainer: Any) -> None:
    """Undo `launch_added_ranks`, and the placement that went with it."""
    if isinstance(launcher := trainer.strategy.launcher, AddedRanksLauncher):
        _switch(trainer, launcher.own)
        internals.set_launcher(trainer.strategy, launcher.own_launcher)


def _switch(trainer: Any, connector: Any) -> None:
    internals.hand_over(trainer.strategy, connector.strategy)
    internals.set_connector(trainer, connector)


class AddedRanksLauncher:
    """It stands where Lightning has a strategy's launcher."""

    def __init__(self, own: Any, wanted: Placement) -> None:
        self.own, self.own_launcher, self.wanted = own, own.strategy.launcher, wanted

    def kill(self, signal_number: int) -> None:
        """Lightning calls this on a signal. The ranks that exist have a launcher of Lightning's, which knows them."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        attachment, call = trainer.trainperf, _TrainerCall(trainer, self.wanted, function, args, kwargs)
        self._use_one_device(trainer)
        reason = "only a fit gains from them"
        if attachment.scope.uses_added_ranks(attachment.settings, trainer.state.fn):
            reason = "Lightning's Tuner runs on one device" if internals.is_tuner_run(trainer) else ""
        if not reason:
            generators, attachment.monitor.steps = RNGState(torch.device("cpu")), 0
            try:
                return _run_on_ranks(call)
            except Exception as error:
                if not attachment.skips_failures or not _can_start_again(trainer):
                    raise
                reason = describe_error(error)
            generators.restore()
        with _without_ranks(attachment, reason):
            if trainer.strategy is self.own.strategy and self.own_launcher:
                return self.own_launcher.launch(function, *args, trainer=trainer, **kwargs)
            return function(*args, **kwargs)

    def _use_one_device(self, trainer: Any) -> None:
        _switch(trainer, self.own)
        devices = self.wanted.devices
        if (own := Placement.of(trainer)).accelerator != self.wanted.accelerator or isinstance(devices, tuple):
            first = dataclasses.replace(own, accelerator=self.wanted.accelerator)
            first = dataclasses.replace(first, devices=devices[:1] if isinstance(devices, tuple) else 1)
            place(trainer, first, trainer.trainperf.settings.without(*RANK_KEYS))
            internals.hand_over(self.own.strategy, trainer.strategy)
        internals.set_launcher(trainer.strategy, self)


@dataclasses.dataclass
class _TrainerCall:
    """A call of a Trainer's. A rank that cannot be forked gets it pickled, with all that it refers to."""

    trainer: Any
    wanted: Placement
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, rank: int, others: RankProcesses | None = None) -> Any:
        trainer, before = self.trainer, self.trainer.strategy
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=str(self.wanted.ranks))
        environment = internals.part_of(trainer, "plugins.environments").LightningEnvironment()
        place(trainer, self.wanted, trainer.trainperf.settings, environment)
        strategy = trainer.strategy
        internals.hand_over(before, strategy)
        strategy.launcher.procs = others.processes if others else []
        try:
            # With LOCAL_RANK set, it starts nothing, and only shares the cores out.
            result = strategy.launcher.launch(self.function, *self.args, trainer=trainer, **self.kwargs)
        except BaseException:
            with contextlib.suppress(Exception):
                strategy.teardown()  # Lightning will tear down the other strategy
            raise
        finally:
            strategy.launcher.procs = []  # they cannot be pickled, and a later call's ranks may need this strategy
        if isinstance(strategy, ShardedStrategy):
            unshard(strategy)
        return result


def _run_on_ranks(call: _TrainerCall) -> Any:
    trainer = call.trainer
    if dist.is_initialized() and dist.get_world_size() == 1:  # from a run under the script's own `strategy="ddp"`
        dist.destroy_process_group()
    with contextlib.ExitStack() as undo:
        undo.callback(_restore_variables, {name: os.environ.get(name) for name in _VARIABLES})
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch would put the rank before each line
        undo.callback(_leave_group)
        undo.callback(_switch, trainer, internals.connector_of(trainer))
        environment = internals.part_of(trainer, "plugins.environments").LightningEnvironment()
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        devices = call.wanted.devices if isinstance(call.wanted.devices, tuple) else None
        gc.collect()  # an earlier run's process group holds sockets, which would rule out a fork
        with RankProcesses(call, call.wanted.ranks, trainer.lightning_module, devices) as others:
            return call(0, others)


def _leave_group() -> None:
    if not dist.is_initialized():
        return
    if sys.exc_info()[0] and dist.get_backend() == "nccl":  # it would wait for collectives that can never finish
        torch_internals.abort_process_groups()
    else:
        dist.destroy_process_group()


def _restore_variables(saved: dict[str, str | None]) -> None:
    for name, value in saved.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _can_start_again(trainer: Any) -> bool:
    """Whether the ranks failed before they had changed the model."""
    monitor, weights = trainer.trainperf.monitor, trainer.lightning_module.parameters()
    return not monitor.steps and not monitor.in_batch and not any(map(torch_internals.is_sharded, weights))


@contextlib.contextmanager
def _without_ranks(attachment: Any, reason: str) -> Iterator[None]:
    dropped = {key: reason for key in attachment.settings.given() if key in RANK_KEYS}
    with contextlib.ExitStack() as undo:
        undo.callback(override(attachment, "settings", attachment.settings.without(*dropped)))
        undo.callback(override(attachment, "dropped", attachment.dropped | dropped))
        yield
