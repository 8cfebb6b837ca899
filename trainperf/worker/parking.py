"""What a script's process does in place of `fit`: it serves trials, or becomes one. It never returns to the script."""

import contextlib
import os
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from trainperf._utils.forking import flush_output, why_not_forkable
from trainperf.bootstrap.channel import Channel, connect
from trainperf.bootstrap.startup import end_command, refuse
from trainperf.errors import ConfigError
from trainperf.sandbox.layers import note_prepared
from trainperf.worker import rank_readers, server
from trainperf.worker.elastic import run_trial
from trainperf.worker.rank import run_rank, user_traceback
from trainperf.worker.request import Request
from trainperf.worker.targets.parked import Parked


def park(folder: Path, trainer: Any, arguments: dict[str, Any], is_rank: bool, seconds: float) -> NoReturn:
    """`arguments` are those of `fit`, which the script called after `seconds`.

    `is_rank` says that the command was started as one rank of one trial.
    """
    try:
        _take_trials(folder, trainer, arguments, is_rank, seconds)
    except EOFError:
        if is_rank:  # its group is the whole trial, whose other ranks may not have finished
            with contextlib.suppress(psutil.Error):
                psutil.Process(os.getpgrp()).wait()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        end_command()


def _take_trials(folder: Path, trainer: Any, arguments: dict[str, Any], is_rank: bool, seconds: float) -> None:
    try:
        parked = Parked(trainer, arguments, sets_up_data=not is_rank, seconds=seconds)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        flush_output()
        refuse(folder, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", user_traceback(error))
        return
    flush_output()
    note_prepared()
    obstacle = why_not_forkable(parked.module)
    if parked.placement.ranks > 1 and rank_readers.readers:
        obstacle = f"{min(rank_readers.readers)} asks for its rank before fit"
    if obstacle:
        print(f"trainperf: each trial starts this command again, because {obstacle}.", flush=True)
    parked.is_forked = not obstacle and not is_rank
    channel = connect(folder)
    channel.send(group=os.getpgrp(), forks=parked.is_forked, memory=psutil.Process().memory_info().rss)
    if parked.is_forked:
        server.serve(channel, parked)
    elif is_rank:
        _become_rank(channel, parked)
    else:
        _become_trial(channel, parked)
    channel.receive_one()  # until it is killed


def _become_rank(channel: Channel, parked: Parked) -> None:
    request = Request.from_json(channel.receive_one())
    server.become_trial(request)
    succeeded = run_rank(request, os.getpid(), parked, launched=True)
    flush_output()
    channel.send(succeeded=succeeded)


def _become_trial(channel: Channel, parked: Parked) -> None:
    """A trial of one rank runs right here. One of several goes back to the supervisor, with its devices and nodes."""
    request = Request.from_json(channel.receive_one())
    folder = str(request.folder)
    layout = (1, 1)
    with contextlib.suppress(ConfigError):  # `run_trial` reports it
        layout = parked.layout(request.trial.settings)
    if layout != (1, 1):
        channel.send(folder=folder, layout=layout)
    else:
        channel.send(folder=folder, pid=os.getpgrp())
        server.become_trial(request)
        run_trial(request, os.getpid(), parked)
        flush_output()
        channel.send(folder=folder, exit=0)
