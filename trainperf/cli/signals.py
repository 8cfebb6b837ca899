"""Make every request to end a command look like Ctrl-C."""

import signal
from typing import Any


def stop_as_on_ctrl_c() -> None:
    """A terminal that closes sends SIGHUP twice, from the shell and from the kernel, and a logout adds SIGTERM. Only
    the first signal interrupts: the others would fall in the writing of the results. Ctrl-C always interrupts.
    """
    is_stopping = False

    def interrupt(number: int, _: Any) -> None:
        nonlocal is_stopping
        if number == signal.SIGINT or not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
