"""Start a trial's ranks with torch's elastic launcher, and find the cause when one fails."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from trainperf._utils import machine, pauses
from trainperf._utils.files import read_json, write_json
from trainperf._utils.optional import psutil
from trainperf._utils.torch_internals import store_on
from trainperf.errors import ConfigError, Unsupported
from trainperf.records.nodes import (
    JOIN_SECONDS,
    LOOPBACK,
    differing,
    disagreement,
    fingerprints,
    listen,
    master_address,
    node_rank,
)
from trainperf.records.rules import check_rules
from trainperf.records.trial import OUTCOME_FILE, Result
from trainperf.worker.context import Parked, Suspendable, run_to_end
from trainperf.worker.rank import failure_file, run_rank
from trainperf.worker.relaunch import relaunch_rank
from trainperf.worker.request import Request

# What the other ranks see when one is gone.
_PEER_ERRORS = (
    "Connection reset",
    "Connection closed",
    "Broken pipe",
    "SIGTERM",
    "NCCL error",
    "remote process exited",
)
_LINGER_SECONDS = 3
_told_to_end = threading.Event()


def run_trial(request: Request, server: int, parked: Parked | None) -> Suspendable[None]:
    """Leaves `outcome.json` in the trial's folder, unless this process is itself killed."""
    folder = request.folder
    try:
        on_node, nodes = _layout(request, parked)
        check_rules(request.trial.settings, on_node * nodes, training=False)
        if on_node * nodes == 1 and not (parked and parked.rank_command):
            yield from run_rank(request, server, parked)
            causes = _reported(folder)
        else:
            causes = _run_ranks(request, server, parked, on_node, nodes)
    except ConfigError as error:
        causes = [_cause("unsupported", str(error))]
    if causes and not (folder / OUTCOME_FILE).exists():
        write_json(
            folder / OUTCOME_FILE, min(causes, key=lambda cause: (_is_caused_by_another_rank(cause), cause["time"]))
        )


def _layout(request: Request, parked: Parked | None) -> tuple[int, int]:
    """The devices on each node, and the nodes."""
    settings = request.trial.settings
    if parked:
        return parked.layout(settings)
    if request.layout:
        return request.layout
    from trainperf.integrations.lightning.placement import device_count, device_type

    return device_count(settings.devices or 1, device_type(settings.accelerator)), settings.num_nodes


def _cause(status: str, reason: str) -> dict[str, Any]:
    return Result(status=status, reason=reason).to_json() | {"time": 0}


def _is_caused_by_another_rank(cause: dict[str, Any]) -> bool:
    return any(echo in cause["reason"] for echo in _PEER_ERRORS)


def _reported(folder: Path) -> list[dict[str, Any]]:
    return [read_json(path) for path in folder.glob("failure-*.json")]


def _run_ranks(request: Request, server: int, parked: Parked | None, on_node: int, nodes: int) -> list[dict[str, Any]]:
    """The causes of the trial's failure, or none if it succeeded."""
    trial, folder, number = request.trial, request.folder, request.number
    node = node_rank() if nodes > 1 else 0
    host, port = master_address(nodes)
    if host in LOOPBACK:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    store = _join(host, port, number, fingerprints(trial)) if node else _host(host, port, number, fingerprints(trial))
    _await_nodes(store, nodes)
    config = LaunchConfig(
        min_nodes=nodes,
        max_nodes=nodes,
        nproc_per_node=on_node,
        run_id="trainperf",
        rdzv_backend="static",
        rdzv_endpoint=f"{host}:{store.port}",
        rdzv_configs={"rank": node, "timeout": JOIN_SECONDS},
        local_addr=host if host in LOOPBACK else None,
        max_restarts=0,
        start_method="fork",
        monitor_interval=0.05,
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    if nodes > 1:
        threading.Thread(target=_end_with_the_others, args=(host, store.port), daemon=True).start()
    oom_kills = machine.oom_kills()
    try:
        elastic_launch(config, _rank)(request, server, parked)
        return []
    except ChildFailedError as error:
        causes = _reported(folder)
        for rank, ended in error.failures.items():
            if not failure_file(folder, rank).exists() and not _told_to_end.is_set():
                status, reason = machine.explain_exit(ended.exitcode, oom_kills)
                causes.append(_cause(status, f"Rank {rank}: {reason}"))
    except DistError as error:
        causes = [_cause("crashed", f"The nodes did not all meet at {host}:{store.port}: {error}")]
    return _exchange(store, node, nodes, causes) or [_cause("crashed", "Another node failed or went away.")]


def _rank(request: Request, server: int, parked: Parked | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the launcher's handler was inherited
    if parked and parked.rank_command:
        succeeded = relaunch_rank(request, parked.rank_command, parked.seconds_to_start)
    elif request.layout:
        succeeded = relaunch_rank(request, request.trial.recipe.command or [])
    else:
        succeeded = run_to_end(run_rank(request, server, parked, launched=True))
    if not succeeded:
        _wait_for_the_cause(failure_file(request.folder, int(os.environ["RANK"])))
        os._exit(1)


def _wait_for_the_cause(failure: Path) -> None:
    """The launcher tells of one dead rank only. One that has merely lost its peer waits to be ended by it."""
    if failure.exists() and _is_caused_by_another_rank(read_json(failure)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_LINGER_SECONDS)


def _host(host: str, port: int, number: int, config: dict[str, str]) -> TCPStore:
    """The launcher then shares this store. Left to itself, it would listen on every interface."""
    listener = listen(host, port)
    port = listener.getsockname()[1]
    store = TCPStore(host, port, None, True, wait_for_workers=False, multi_tenant=True, **store_on(listener))
    store.set("trial", json.dumps([number, config]))
    return store


def _join(host: str, port: int, number: int, config: dict[str, str]) -> TCPStore:
    """In a sweep, the first node may still be ending the trial before, or may have gone on without us."""
    deadline = pauses.clock() + JOIN_SECONDS
    while pauses.clock() < deadline:
        with contextlib.suppress(DistError, OSError):
            socket.create_connection((host, port), 5).close()
            store = TCPStore(host, port, timeout=timedelta(seconds=10))
            first_number, first_config = json.loads(store.get("trial"))
            if first_number == number:
                if keys := differing(first_config, config):
                    store.set("mismatch", disagreement(node_rank(), keys))
                store.add("joined", 1)
                return store
            if first_number > number:
                raise Unsupported("The first node went on to the next trial; its table has the reason.")
        time.sleep(0.2)
    raise Unsupported(f"The first node did not answer at {host}:{port} within {JOIN_SECONDS} s.")


def _await_nodes(store: TCPStore, nodes: int) -> None:
    deadline = pauses.clock() + JOIN_SECONDS
    while (joined := 1 + store.add("joined", 0)) < nodes:
        if pauses.clock() > deadline:
            raise Unsupported(f"Only {joined} of {nodes} nodes joined within {JOIN_SECONDS} s.")
        time.sleep(0.1)
    if store.check(["mismatch"]):
        refusal = store.get("mismatch").decode()
        time.sleep(1)  # so that all can read it before the store goes
        raise Unsupported(refusal)


def _end_with_the_others(host: str, port: int) -> None:
    """NCCL does not notice a dead peer for many minutes."""
    with contextlib.suppress(DistError):
        store = TCPStore(host, port)
        while not store.check(["failed"]):
            time.sleep(0.5)
    _told_to_end.set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.kill()


def _exchange(store: TCPStore, node: int, nodes: int, causes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tell the other nodes why this one failed, and hear from them."""
    keys = [f"cause/{other}" for other in range(nodes)]
    with contextlib.suppress(DistError):
        store.set(keys[node], json.dumps(causes))
        store.set("failed", "1")
        deadline = pauses.clock() + 5
        while not store.check(keys) and pauses.clock() < deadline:
            time.sleep(0.1)
        causes = [cause for key in keys if store.check([key]) for cause in json.loads(store.get(key))]
        time.sleep(0.5 if node == 0 and nodes > 1 else 0)  # the store goes with this process
    return causes
