"""The life of one rank: set the process up, run its task, and say why if that fails."""

import functools
import json
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from trainperf._utils import machine, nvml
from trainperf._utils.files import write_json
from trainperf._utils.forking import flush_output, reopen_files
from trainperf.data.loader.caching import fill_caches_before_training
from trainperf.errors import ConfigError, Diverged, OverBudget, TrainperfError, Unsupported
from trainperf.measure.memory import is_out_of_memory
from trainperf.records.trial import Result
from trainperf.sandbox.process import save_logs
from trainperf.worker.context import Parked, Place, Suspendable, Worker
from trainperf.worker.request import IMPORTS_FILE, Request
from trainperf.worker.tasks import survey, timing, train

_TASKS: dict[str, Callable[[Worker], Suspendable[None]]] = {
    "train": train.train,
    "quality": train.quality,
    "check": train.check,
    "check_compile": train.check_compile,
    "pilot": timing.pilot,
    "timed": timing.timed,
    "timed_steps": functools.partial(timing.timed, epoch_starts=False),
    "survey": survey.survey,
    "survey_without_saving": functools.partial(survey.survey, saves=False),
    "guarded_survey": functools.partial(survey.survey, saves=False),
    "replays": functools.partial(survey.survey, then_replays=True),
}
# These need Lightning, and are imported when they are asked for.
LIGHTNING_WORKER = "trainperf.worker.lightning.worker"
_LIGHTNING_TASKS = {
    "inference_pilot": "lightning.inference:inference_pilot",
    "inference_timed": "lightning.inference:inference_timed",
    "prove": "tasks.selftest:prove",
    "prove_guard": "tasks.selftest:prove_guard",
    "stopwatch": "tasks.selftest:stopwatch",
}
_STATUSES = ((Diverged, "diverged"), (OverBudget, "oom"), (ConfigError, "unsupported"))


def run_rank(request: Request, server: int, parked: Parked | None, launched: bool = False) -> Suspendable[bool]:
    """Whether it succeeded. If not, the reason is in its `failure_file`. `launched` ranks are torch's launcher's."""
    folder = request.folder
    ranks = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] if launched else []
    place = Place(request.trial, folder, server, *ranks)
    fill_caches_before_training()
    worker = parked.worker(place) if parked else pkgutil.resolve_name(LIGHTNING_WORKER).LightningWorker(place)
    _limit_threads(int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1, is_command=parked is not None)
    if parked:
        reopen_files()
    try:
        yield from _run_task(request.trial.task, worker)
        return True
    except BaseException as error:
        failed = time.time()
        traceback.print_exc()
        write_json(failure_file(folder, worker.rank), failure(worker, error).to_json() | {"time": failed})
        return False
    finally:
        if worker.local_rank == 0:
            save_logs(folder)
        if worker.local_rank == 0 and request.layer and not parked:
            imports = [name for name in sys.modules if is_worth_preloading(name)]
            Path(request.layer, IMPORTS_FILE).write_text(json.dumps(imports))
        flush_output()


def _run_task(name: str, worker: Worker) -> Suspendable[None]:
    if name in _TASKS:
        yield from _TASKS[name](worker)
    elif type(worker).__module__ == LIGHTNING_WORKER:
        pkgutil.resolve_name(f"trainperf.worker.{_LIGHTNING_TASKS[name]}")(worker)
    else:
        raise Unsupported("mode=inference needs a LightningModule, whose validation_step shows how to call the model.")


def failure_file(folder: Path, rank: int) -> Path:
    return folder / f"failure-{rank}.json"


def _limit_threads(on_node: int, is_command: bool) -> None:
    """torch would give every rank all the cores, even those outside a container's quota."""
    # A command keeps the threads of its real run, where Lightning divides them only among several ranks.
    if is_command and (on_node == 1 or "OMP_NUM_THREADS" in os.environ):
        return
    torch.set_num_threads(max(1, min(torch.get_num_threads(), machine.cores() // on_node)))


def is_worth_preloading(name: str) -> bool:
    """Slow to import, and safe to fork afterwards. DALI may touch CUDA, which is not."""
    return name.partition(".")[0] in ("timm", "transformers", "torchao", "pytorch_lightning") or (
        name == "nvidia.dali" and not nvml.gpus()
    )


def failure(worker: Worker, error: BaseException) -> Result:
    text = " ".join(str(error).split())
    where = f"Rank {worker.rank}: " if worker.ranks > 1 else ""
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return worker.result(status, reason=text)
    if is_out_of_memory(error):
        advice = "Try micro_batch_size=auto or checkpointing=full."
        return worker.result("oom", reason=f"{where}Out of memory. {advice} ({text[:200] or type(error).__name__})")
    if isinstance(error, TrainperfError):
        # A loader's worker sends its error back with the whole traceback in the message.
        return worker.result("crashed", reason=where + text.rpartition("TrainperfError: ")[2])
    if isinstance(error, SystemExit):
        text = "training was stopped by SIGTERM or sys.exit"
    if "Original Traceback" in text:
        text = text.rpartition(f"{type(error).__name__}: ")[2]
    return worker.result(
        "crashed", reason=f"{where}{type(error).__name__}: {text[:500]}", traceback=user_traceback(error)
    )


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on: ours and Lightning's above it explain nothing."""
    report = traceback.TracebackException.from_exception(error)
    libraries = (os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    not_the_users = (
        str(Path(__file__).parents[1]) + os.sep,
        str(Path(torch.__file__).parents[1]),
        "<frozen",
        *libraries,
    )
    first = next((i for i, frame in enumerate(report.stack) if not frame.filename.startswith(not_the_users)), 0)
    report.stack[:] = report.stack[first:]
    return "".join(report.format())
