"""The life of one rank: set the process up, run its task, and say why if that fails."""

import json
import logging
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from trainperf import machine
from trainperf.errors import ConfigError, Diverged, OverBudget, TrainperfError
from trainperf.files import write_json
from trainperf.trial import Result, Trial
from trainperf.worker.context import Worker
from trainperf.worker.tasks import diagnose, timing, train

_TASKS = {
    "train": train.train,
    "quality": train.quality,
    "pilot": timing.pilot,
    "timed": timing.timed,
    "inference_pilot": timing.inference_pilot,
    "inference_timed": timing.inference_timed,
    "diagnose": diagnose.diagnose,
}
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "not enough memory", "std::bad_alloc")
IMPORTS_FILE = "imports.json"


def run_rank(trial: Trial, folder: Path, server: int, launched: bool = False) -> None:
    """Raises SystemExit on failure, after leaving the reason in `failure-RANK.json`."""
    worker = Worker(trial, folder, server)
    if launched:
        rank, local_rank, ranks = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        worker = Worker(trial, folder, server, rank, local_rank, ranks)
    rank_zero_only.rank = worker.rank  # type: ignore[attr-defined]
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    # torch would give every rank all the cores, even those outside a container's quota.
    on_node = int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1
    torch.set_num_threads(max(1, min(torch.get_num_threads(), machine.cores() // on_node)))
    try:
        _TASKS[trial.task](worker)
    except BaseException as error:
        failed = time.time()
        traceback.print_exc()
        write_json(folder / f"failure-{worker.rank}.json", failure(worker, error).to_json() | {"time": failed})
        raise SystemExit(1) from None
    finally:
        if worker.local_rank == 0:
            (folder / IMPORTS_FILE).write_text(json.dumps([name for name in sys.modules if is_worth_preloading(name)]))
        sys.stdout.flush()


def is_worth_preloading(name: str) -> bool:
    """Slow to import, and safe to fork afterwards. DALI may touch CUDA, which is not."""
    return name.partition(".")[0] in ("timm", "transformers", "torchao") or (
        name == "nvidia.dali" and not machine.gpus()
    )


def failure(worker: Worker, error: BaseException) -> Result:
    text = " ".join(str(error).split())
    where = f"Rank {worker.rank}: " if worker.ranks > 1 else ""
    for kind, status in ((Diverged, "diverged"), (OverBudget, "oom"), (ConfigError, "unsupported")):
        if isinstance(error, kind):
            return worker.result(status, reason=text)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        advice = "Try micro_batch_size=auto or checkpointing=full."
        return worker.result("oom", reason=f"{where}Out of memory. {advice} ({text[:200] or type(error).__name__})")
    if isinstance(error, TrainperfError):
        # A loader's worker sends its error back with the whole traceback in the message.
        return worker.result("crashed", reason=where + text.rpartition("TrainperfError: ")[2])
    if isinstance(error, SystemExit):
        text = "training was stopped by SIGTERM or sys.exit"
    last = text.rpartition(f"{type(error).__name__}: ")[2] if "Original Traceback" in text else text
    return worker.result("crashed", reason=f"{where}{type(error).__name__}: {last[:500]}", traceback=_own_frames(error))


def _own_frames(error: BaseException) -> str:
    """The traceback from the user's first frame on: ours and Lightning's above it explain nothing."""
    report = traceback.TracebackException.from_exception(error)
    ours = (
        str(Path(__file__).parents[1]) + os.sep,
        "<frozen",
        sys.prefix + os.sep + "lib",
        sys.base_prefix + os.sep + "lib",
    )
    first = next((i for i, frame in enumerate(report.stack) if not frame.filename.startswith(ours)), 0)
    report.stack[:] = report.stack[first:]
    return "".join(report.format())
