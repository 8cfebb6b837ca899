"""A launcher such as torchrun, parked where it would start its ranks. Each trial starts them in its place."""

import torch

from trainperf._utils.forking import why_not_forkable
from trainperf.errors import Unsupported
from trainperf.settings import Settings
from trainperf.worker.context import Parked


class ParkedLauncher(Parked):
    """The launcher has read its own arguments and config files, and has set the environment for its ranks."""

    def __init__(self, rank_command: list[str], on_node: int, nodes: int, seconds: float) -> None:
        self.rank_command, self.on_node, self.nodes, self.seconds_to_start = rank_command, on_node, nodes, seconds

    def why_not_forkable(self) -> str | None:
        return why_not_forkable(torch.nn.Module())

    def layout(self, asked: Settings) -> tuple[int, int]:
        """Other ranks would change the global batch of a script's own loop."""
        if asked.devices not in (None, self.on_node):
            raise Unsupported(f"The command itself chooses its ranks, {self.on_node} on a node. Change them there.")
        if asked.num_nodes != self.nodes:
            raise Unsupported(f"The command trains on {self.nodes} nodes. Give num_nodes={self.nodes} on each.")
        return self.on_node, self.nodes
