"""Checkpoints as one plain file, or as a folder to which each rank writes its own shards."""

import os
import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from trainperf._utils.files import replacing
from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import load_shards_alone, local, own_shard
from trainperf._utils.tree import tree_map
from trainperf.errors import ConfigError
from trainperf.integrations.lightning.lightning_internals import may_accumulate

# trainperf's own entry in a checkpoint. In version 1, Lightning's loops had counted micro-batches as batches.
ENTRY, VERSION = "trainperf", 2
_FOLDER_VERSION = 1
_META = "trainperf.pt"
_SHARD = "trainperf-shard:"


def gathered(content: Any, keep: bool = True) -> Any:
    """With each sharded tensor made whole, on the host. Every rank must call it; only those that `keep` hold it."""

    def whole(tensor: Any) -> torch.Tensor | None:
        if local(tensor) is tensor:
            return tensor
        # After a fit the shards are back on the host, where NCCL cannot gather them.
        full = tensor.to(tensor.device_mesh.device_type).full_tensor()
        return full.cpu() if keep else None

    return tree_map(content, torch.Tensor, whole, enter_objects=False)


def placed_like(value: Any, like: Any) -> Any:
    """This rank's part of a whole tensor, if `like` is sharded."""
    if not hasattr(like, "placements") or not torch.is_tensor(value) or value.shape != like.shape:
        return value
    return own_shard(value.contiguous(), like)


def is_sharded_checkpoint(path: str | os.PathLike[str]) -> bool:
    return Path(path, _META).is_file()


def save_sharded(checkpoint: dict[str, Any], path: str | os.PathLike[str], strategy: Any) -> None:
    """Sharded tensors go to torch's distributed checkpoint, and the rest to one small file that names them."""
    import torch.distributed.checkpoint as dcp

    shards: dict[str, torch.Tensor] = {}

    def replace_by_name(tensor: torch.Tensor) -> torch.Tensor | str:
        if local(tensor) is tensor:
            return tensor
        shards[f"{_SHARD}{len(shards)}"] = tensor
        return f"{_SHARD}{len(shards) - 1}"

    rest = tree_map(checkpoint, torch.Tensor, replace_by_name, enter_objects=False)
    folder = Path(strategy.broadcast(os.fspath(path)))
    if folder.exists() and not is_sharded_checkpoint(folder) and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not a sharded checkpoint. Choose another path.")
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    if strategy.is_global_zero:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    strategy.barrier()
    if shards:
        dcp.save(shards, checkpoint_id=partial)
    if strategy.is_global_zero:
        forms = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in shards.items()}
        torch.save({"version": _FOLDER_VERSION, "shards": forms, "checkpoint": rest}, partial / _META)
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)


def load_checkpoint(path: str | os.PathLike[str], weights_only: bool | None = True) -> dict[str, Any]:
    """A checkpoint of either form, whole and on the host."""
    if not is_sharded_checkpoint(path):
        return torch.load(path, "cpu", weights_only=weights_only)
    meta = torch.load(Path(path, _META), "cpu", weights_only=weights_only)
    if meta["version"] > _FOLDER_VERSION:
        raise ConfigError(f"{path} has format version {meta['version']}. Upgrade trainperf to read it.")
    shards = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in meta["shards"].items()}
    if shards:
        _check_metadata(Path(path, ".metadata"))
        load_shards_alone(shards, path)
    return tree_map(meta["checkpoint"], str, lambda name: shards.get(name, name), enter_objects=False)


def accept_all_checkpoint_formats(undo: ExitStack, trainer: Any) -> None:
    """Let the trainer resume from a folder of shards, and from a checkpoint of version 1."""

    @wrap(undo, trainer.strategy, "load_checkpoint")
    def load(original: Any, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if is_sharded_checkpoint(path):
            checkpoint = load_checkpoint(path, *args, **kwargs)
        else:
            checkpoint = original(path, *args, **kwargs)
        version = checkpoint.get(ENTRY, {}).get("version", VERSION)
        if version > VERSION:
            raise ConfigError(f"{path} has format version {version}. Upgrade trainperf to read it.")
        # Version 1 allowed no micro-batches together with the project's own accumulation.
        if version == 1 and "loops" in checkpoint and not may_accumulate(trainer):
            _count_whole_batches(checkpoint["loops"]["fit_loop"])
        return checkpoint


def _count_whole_batches(loop: dict[str, Any]) -> None:
    """Each optimizer step took one of the user's batches."""
    batches = loop["epoch_loop.batch_progress"]
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    if not steps["total"]["completed"]:  # manual optimization, which had no micro-batches
        return
    for span in ("total", "current"):
        surplus = max(0, batches[span]["processed"] - steps[span]["completed"])
        batches[span] = {stage: max(0, count - surplus) for stage, count in batches[span].items()}


def _check_metadata(path: Path) -> None:
    """torch unpickles this file with no limits, so it is first read with the limits of `weights_only`."""
    allowed = {("torch", "Size"), ("torch.serialization", "_get_layout"), ("pathlib", "PosixPath")}
    allowed |= {("pathlib._local", "PosixPath"), ("torch.distributed.checkpoint.filesystem", "_StorageInfo")}

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
            is_metadata = module == "torch.distributed.checkpoint.metadata" and name.lstrip("_")[0].isupper()
            if "." in name or not (is_dtype or is_metadata or (module, name) in allowed):
                raise ConfigError(f"{path} refers to {module}.{name}, which a checkpoint has no need of.")
            return super().find_class(module, name)

    with path.open("rb") as file:
        RestrictedUnpickler(file).load()


def weights_in(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    return checkpoint.get("state_dict", checkpoint)


def export_weights(checkpoint: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Write a checkpoint's weights, sharded or not, as a state dict that the plain model loads."""
    weights = {key: value.contiguous() for key, value in weights_in(load_checkpoint(checkpoint)).items()}
    with replacing(Path(path)) as file:
        torch.save(weights, file)
