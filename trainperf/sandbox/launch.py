"""Run as a program: enter the sandbox that the environment describes, and become the command in the arguments.

Without a command it only finds out whether the sandbox works here.
"""

import os
import signal
import sys

from trainperf._utils import pauses
from trainperf.bootstrap.plan import STARTED_VARIABLE, why_not_started
from trainperf.sandbox import landlock, overlay
from trainperf.sandbox.state import Sandbox


def main(command: list[str]) -> None:
    sandbox = Sandbox.current()
    pauses.keep_within_reach()
    try:
        if sandbox.mechanism == "overlay":
            if not command:
                overlay.check_usable(sandbox)
            overlay.enter(sandbox)
        elif sandbox.mechanism == "landlock":
            landlock.enter(sandbox)
    except OSError as error:
        sys.exit(f"{'The sandbox could not be set up: ' if command else ''}{error.strerror or error}")
    if command:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.environ[STARTED_VARIABLE] = str(pauses.clock())
        try:
            os.execvp(command[0], command)
        except OSError as error:
            sys.exit(why_not_started(command, error))
