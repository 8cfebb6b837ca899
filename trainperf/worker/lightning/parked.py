"""What a script passed to `fit`, as the workload of each trial."""

from typing import Any

import torch

from trainperf._utils import pauses
from trainperf._utils.forking import why_not_forkable
from trainperf._utils.rng import RNGState
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.placement import Placement
from trainperf.measure.memory import tensor_bytes
from trainperf.settings import Settings
from trainperf.worker import cpu_fallback, rank_readers
from trainperf.worker.context import Parked, Place
from trainperf.worker.lightning.copies import attributes_of, copy_of
from trainperf.worker.lightning.worker import LightningWorker
from trainperf.worker.targets.workload import Workload

_DATA = ("train_dataloaders", "val_dataloaders", "datamodule")
_HOST = torch.device("cpu")


class ParkedFit(Parked):
    """`arguments` are those of `fit`, called after `seconds`."""

    def __init__(self, trainer: Any, arguments: dict[str, Any], sets_up_data: bool, seconds: float = 0) -> None:
        began = pauses.clock()
        package = internals.package_of(trainer)
        self.trainer = trainer
        self._model = arguments["model"]
        self.module = getattr(self._model, "_orig_mod", self._model)  # inside what `torch.compile` returned
        if not isinstance(self.module, package.LightningModule):
            raise TypeError(f"Trainer.fit takes a LightningModule of {package.__name__}, not {type(self.module)}.")
        self._data = {key: arguments[key] for key in _DATA if arguments.get(key) is not None}
        if isinstance(self._data.get("train_dataloaders"), package.LightningDataModule):
            self._data["datamodule"] = self._data.pop("train_dataloaders")
        self._ckpt_path = arguments.get("ckpt_path")
        # Later versions of Lightning take more, such as `weights_only`.
        self.fit_options = {key: arguments[key] for key in arguments.keys() - {"model", "ckpt_path", *_DATA}}
        self.placement = Placement.of(trainer)
        self._weight_bytes = tensor_bytes([*self.module.parameters(), *self.module.buffers()], _HOST)
        self._spare: Workload | Exception | None = None
        self._is_prepared = self._is_set_up = False
        self._random = self._random_after_setup = RNGState()
        if sets_up_data and isinstance(trainer.strategy, package.strategies.SingleDeviceStrategy):
            self._set_up_data()
        self.seconds_to_start = seconds + pauses.clock() - began

    def why_not_forkable(self) -> str | None:
        if self.placement.ranks > 1 and rank_readers.readers:
            return f"{min(rank_readers.readers)} asks for its rank before fit"
        return why_not_forkable(self.module)

    def worker(self, place: Place) -> LightningWorker:
        return LightningWorker(place, self)

    def settings(self, asked: Settings) -> Settings:
        settings = cpu_fallback.settings_for(self.trainer, asked)
        if self.placement.num_nodes > 1 and "num_nodes" not in settings.given():
            nodes = self.placement.num_nodes
            raise Unsupported(f"The command trains on {nodes} nodes. Give num_nodes=1, or num_nodes={nodes} on each.")
        return settings

    def layout(self, asked: Settings) -> tuple[int, int]:
        """The devices on each node, and the nodes."""
        placement = self.placement.under(self.settings(asked))
        return placement.on_node, placement.num_nodes

    def workload(self, asked: Settings, keeps_spare: bool) -> Workload:
        """The script's own objects, once in each rank. `keeps_spare` makes `copy` possible afterwards."""
        datamodule = self._data.get("datamodule")
        if self._is_set_up and self.placement.under(self.settings(asked)) != self.placement:
            # Its `setup` may depend on the ranks or the device.
            vars(datamodule).clear()
            vars(datamodule).update(self._data_before_setup)
            self._is_set_up = False
        workload = Workload(self.trainer, self.module, self._data, self._ckpt_path)
        if keeps_spare:
            try:
                self._spare = copy_of(workload)
            except Exception as error:
                self._spare = error
        if self._model is not self.module:
            workload.module = internals.part_of(self.trainer, "utilities.compile").from_compiled(self._model)
        if self._is_prepared:
            internals.skip_prepare_data(self.trainer)
        return self._from_the_start(workload)

    def copy(self) -> Workload:
        """The workload as it was at `fit`."""
        if not isinstance(self._spare, Workload):
            raise Unsupported(f"the command's module and Trainer cannot be copied ({self._spare})")
        workload = copy_of(self._spare)
        for owner in (workload.module, workload.data.get("datamodule")):
            if self._is_prepared and owner is not None:
                owner.prepare_data = lambda: None
        return self._from_the_start(workload)

    def extra_bytes(self, trainer: Any) -> int:
        """The host memory in copies of the weights that a trial has, and the real run does not."""
        spares = trainer.num_devices * self._weight_bytes if isinstance(self._spare, Workload) else 0
        if not self.is_forked:
            return spares
        # On a CPU, the server's frozen weights are the very pages that the trial uses.
        trained = tensor_bytes((weight for weight in self.module.parameters() if weight.requires_grad), _HOST)
        return spares + (
            min(trained, self._weight_bytes) if trainer.strategy.root_device == _HOST else self._weight_bytes
        )

    def _set_up_data(self) -> None:
        """Once for all trials, in Lightning's order. Tokenizing and indexing often happen here."""
        datamodule = self._data.get("datamodule")
        internals.prepare_data_early(self.trainer, self.module, datamodule)
        self._is_prepared, self._random = True, RNGState()
        if datamodule is not None:
            self._data_before_setup = attributes_of(datamodule)
            datamodule.setup(stage=self.trainer.state.fn)
            self._is_set_up, self._random_after_setup = True, RNGState()

    def _from_the_start(self, workload: Workload) -> Workload:
        self._random.restore()  # also because Python's generator seeds itself anew in a forked process
        if self._is_set_up:
            self._skip_setup(workload.data["datamodule"])
        return workload

    def _skip_setup(self, datamodule: Any) -> None:
        """The next `setup` for a fit only leaves the random generators as the real one did."""
        before, real_setup = vars(datamodule).get("setup"), datamodule.setup

        def setup(stage: str) -> None:
            del datamodule.setup
            if before:
                datamodule.setup = before
            if stage == "fit":
                self._random_after_setup.restore()
            else:
                real_setup(stage=stage)

        datamodule.setup = setup
