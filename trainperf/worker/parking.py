"""What a script's process does where its training would begin: it serves trials, or becomes one."""

import contextlib
import gc
import os
import traceback
from collections.abc import Callable
from pathlib import Path

from trainperf._utils import pauses
from trainperf._utils.forking import flush_output
from trainperf._utils.optional import psutil
from trainperf.bootstrap.channel import Channel, connect
from trainperf.bootstrap.startup import end_command, refuse
from trainperf.errors import ConfigError
from trainperf.sandbox.layers import note_prepared
from trainperf.worker import server
from trainperf.worker.context import Parked, Suspendable
from trainperf.worker.elastic import run_trial
from trainperf.worker.rank import run_rank, user_traceback
from trainperf.worker.request import Request

# Python collects its garbage three times as it exits, and frees every module. That takes as long as about this many
# collections. A trial cannot time it, since the script's finalizers must not run.
_COLLECTIONS_IN_AN_EXIT = 5


def park(folder: Path, is_rank: bool, find: Callable[[], Parked]) -> None:
    """It returns only in a trial that is to train in the script's own loop.

    `is_rank` says that the command was started as one rank of one trial.
    """
    Parked.suspended = _live(folder, is_rank, find)
    next(Parked.suspended)


def _live(folder: Path, is_rank: bool, find: Callable[[], Parked]) -> Suspendable[None]:
    try:
        yield from _take_trials(folder, is_rank, find)
    except EOFError:
        if is_rank:  # its group is the whole trial, whose other ranks may not have finished
            with contextlib.suppress(psutil.Error):
                psutil.Process(os.getpgrp()).wait()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        end_command()


def _take_trials(folder: Path, is_rank: bool, find: Callable[[], Parked]) -> Suspendable[None]:
    try:
        parked = find()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        flush_output()
        refuse(folder, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", user_traceback(error))
        return
    flush_output()
    note_prepared()
    began = pauses.clock()
    gc.collect()
    parked.seconds_to_exit = _COLLECTIONS_IN_AN_EXIT * (pauses.clock() - began)
    obstacle = None if is_rank else parked.why_not_forkable()
    if obstacle:
        print(f"trainperf: each trial starts this command again, because {obstacle}.", flush=True)
    parked.is_forked = not obstacle and not is_rank
    channel = connect(folder)
    channel.send(group=os.getpgrp(), forks=parked.is_forked, memory=psutil.Process().memory_info().rss)
    if parked.is_forked:
        yield from server.serve(channel, parked)
    elif is_rank:
        yield from _become_rank(channel, parked)
    else:
        yield from _become_trial(channel, parked)
    channel.receive_one()  # until it is killed


def _become_rank(channel: Channel, parked: Parked) -> Suspendable[None]:
    request = Request.from_json(channel.receive_one())
    server.become_trial(request)
    succeeded = yield from run_rank(request, os.getpid(), parked, launched=True)
    flush_output()
    channel.send(succeeded=succeeded)


def _become_trial(channel: Channel, parked: Parked) -> Suspendable[None]:
    """A trial of one rank, or of a launcher, runs right here. Any other goes back to the supervisor with its layout."""
    request = Request.from_json(channel.receive_one())
    folder = str(request.folder)
    layout = (1, 1)
    with contextlib.suppress(ConfigError):  # `run_trial` reports it
        layout = parked.layout(request.trial.settings)
    if layout != (1, 1) and not parked.rank_command:
        channel.send(folder=folder, layout=layout)
    else:
        channel.send(folder=folder, pid=os.getpgrp())
        server.become_trial(request)
        yield from run_trial(request, os.getpid(), parked)
        flush_output()
        channel.send(folder=folder, exit=0)
