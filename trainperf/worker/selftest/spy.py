"""Look at a fit from the inside, for signs that the settings took effect."""

import gc
import queue
import resource
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback
from PIL.JpegImagePlugin import JpegImageFile
from torch.multiprocessing.reductions import StorageWeakRef
from torchvision.transforms import functional as vision

from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import is_sharded
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.measure.clock import compilations
from trainperf.measure.memory import MB, allocator_segments, graph_pool_bytes, heap_bytes
from trainperf.records.observations import Observations
from trainperf.settings import Settings
from trainperf.techniques import matmul, winograd


class Spy(Callback):
    def __init__(self, settings: Settings) -> None:
        self.seen, self._settings = Observations(), settings
        self._workers: set[int] = set()
        self._undo, self._rows = ExitStack(), 0
        # Recomputation takes back what a hook adds to a list, and cannot reach into a queue.
        self._outputs: queue.SimpleQueue[tuple[torch.Size, torch.dtype]] = queue.SimpleQueue()
        self._storages: queue.SimpleQueue[StorageWeakRef] = queue.SimpleQueue()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        seen, device, weights = self.seen, pl_module.device, list(pl_module.parameters())
        seen.device, seen.gpus, seen.ranks = weights[0].device.type, torch.cuda.device_count(), trainer.world_size
        seen.sharded, seen.weight_is_nhwc = any(map(is_sharded, weights)), _is_nhwc(weights[0])
        seen.threads, seen.cudnn_benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
        seen.tf32 = torch.get_float32_matmul_precision() == "high"
        seen.fused = bool(trainer.optimizers[0].param_groups[0].get("fused"))
        seen.pooled = self._settings.allocator == "pooled" and _is_pooled(device)
        self._look_at(trainer.train_dataloader)
        for owner, name in (matmul, "onednn_linear"), (winograd, "convolve"):
            wrap(self._undo, owner, name)(self._counting("own_kernels"))
        if self._settings.cache_frozen or self._settings.lazy_logits:
            wrap(self._undo, torch.nn.functional, "linear")(self._count_rows)
        layer = next((module.watched for module in pl_module.modules() if hasattr(module, "watched")), None)
        if layer and self._settings.compile == "none":  # a hook would break the compiled graph
            outputs = self._outputs
            layer.register_forward_hook(lambda _, args, output: outputs.put((output.shape, output.dtype)))
            storages = self._storages
            layer.register_forward_hook(lambda _, args, output: storages.put(StorageWeakRef(output.untyped_storage())))

    def _look_at(self, loader: Any) -> None:
        if isinstance(loader, ImageLoader):
            self.seen.cache_file = getattr(getattr(loader.plan.source, "records", None), "path", "")
        else:
            self.seen.workers, self.seen.prefetch = loader.num_workers, loader.prefetch_factor
            self.seen.pinned = loader.pin_memory
            # The checks and the filling of a cache came before.
            wrap(self._undo, JpegImageFile, "__init__")(self._counting("images_opened"))
            wrap(self._undo, vision, "to_tensor")(self._counting("images_finished"))

    def _count_rows(self, original: Any, inputs: torch.Tensor, *args: Any) -> Any:
        self._rows += inputs.shape[:-1].numel()
        return original(inputs, *args)

    def _counting(self, name: str) -> Callable[..., Any]:
        def count(original: Any, *args: Any, **kwargs: Any) -> Any:
            setattr(self.seen, name, getattr(self.seen, name) + 1)
            return original(*args, **kwargs)

        return count

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not trainer.global_step:
            self.seen.batch, self.seen.input_is_nhwc = len(batch[0]), _is_nhwc(batch[0])
        self._rows = 0
        self._workers |= {child.pid for child in psutil.Process().children()}
        # On a GPU, all that the allocator holds is the training's. The heap also holds Python's own objects.
        self._before = 0 if pl_module.device.type == "cuda" else heap_bytes()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        device = pl_module.device
        held = torch.cuda.memory_allocated(device) if device.type == "cuda" else heap_bytes()
        self.seen.allocator_mb = (held - self._before) / MB
        if storages := [self._storages.get() for _ in range(self._storages.qsize())]:
            self.seen.result_is_kept = not storages[-1].expired()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        seen, outputs = self.seen, [self._outputs.get() for _ in range(self._outputs.qsize())]
        seen.linear_rows = min(self._rows, seen.linear_rows or self._rows)
        if self._settings.loader == "dali" and not seen.dali:
            seen.dali = any(type(thing).__module__ == "nvidia.dali.pipeline" for thing in gc.get_objects())
        if outputs and not seen.layer_calls:
            seen.layer_calls, seen.layer_dtype = len(outputs), str(outputs[0][1])
            seen.layer_batch, seen.layer_length = outputs[-1][0][:2]

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.seen.steps, self.seen.compiled = trainer.global_step, compilations() > 0
        self.seen.worker_starts = len(self._workers)
        self._undo.close()
        self.seen.graphs = graph_pool_bytes(pl_module.device) > 0


def _is_nhwc(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _is_pooled(device: torch.device) -> bool:
    if device.type == "cuda":
        torch.ones(2**24, device=device)
        return any(segment.get("is_expandable") for segment in allocator_segments(device))
    # A large block needs no new pages if an earlier one was kept. Small ones can split the first few.
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 20:
            return True
    return False
