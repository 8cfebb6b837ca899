"""This node's rank and the rendezvous address, from the environment that torchrun, Slurm or the user has set."""

import json
import os
import re
import socket

from trainperf._utils.fingerprint import digest
from trainperf.errors import Unsupported
from trainperf.records.trial import Trial

LOOPBACK = ("127.0.0.1", "localhost")
JOIN_SECONDS = 600


def node_rank() -> int:
    names = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")
    return int(next((os.environ[name] for name in names if name in os.environ), 0))


def master_address(nodes: int) -> tuple[str, int]:
    """The first node's host and port. On one node, any free port will do."""
    if nodes == 1:
        return LOOPBACK[0], 0
    variables = (_from_slurm() if "SLURM_NODEID" in os.environ else {}) | dict(os.environ)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in variables]:
        raise Unsupported(f"num_nodes={nodes} needs {' and '.join(missing)}, and NODE_RANK, set on each node.")
    # Under torchrun, its own store holds the port.
    return variables["MASTER_ADDR"], int(variables["MASTER_PORT"]) + ("TORCHELASTIC_RUN_ID" in os.environ)


def _from_slurm() -> dict[str, str]:
    """The host and port that Lightning would choose. A list such as `gpu[03-05,09],cpu1` begins with `gpu03`."""
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_NODELIST", LOOPBACK[0]))
    job = os.environ.get("SLURM_JOB_ID")
    return {"MASTER_ADDR": re.split("[, ]", hosts)[0], "MASTER_PORT": str(15000 + int(job[-4:]) if job else 12910)}


def listen(host: str, port: int) -> socket.socket:
    """Only on loopback if `host` is local, and otherwise on all interfaces."""
    try:
        return socket.create_server((LOOPBACK[0] if host in LOOPBACK else "", port), backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Unsupported(f"Cannot listen on port {port}: {cause}. Change MASTER_PORT.") from None


def fingerprints(trial: Trial) -> dict[str, str]:
    """A digest of each config value, for nodes to compare. Each node may have its own working directory."""
    here = json.dumps(os.getcwd())[1:-1]
    return {key: digest(json.dumps(value, default=str).replace(here, "")) for key, value in trial.config().items()}


def differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def disagreement(node: int, keys: list[str]) -> str:
    return f"Node {node} and the first node differ in {', '.join(keys)}. Run the same command on each."
