import contextlib
import ctypes
import threading
import time

from helpers import until

from trainperf.measure.waiting import Waiting


@contextlib.contextmanager
def a_thread_that_computes():
    """It spins without the GIL for as long as the block lasts, however slow the machine is."""
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    thread = threading.Thread(target=libc.pthread_spin_lock, args=[lock])
    thread.start()
    try:
        until(lambda: time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) > 0.02)
        yield
    finally:
        libc.pthread_spin_unlock(lock)
        thread.join()


def sleep_while_watched():
    """Sleep until the other threads have been sampled 20 times. Returns the seconds slept, and the longest wait."""
    start, slept, waiting = time.monotonic(), 0, Waiting()
    while len(waiting._idle) < 20:
        time.sleep(0.25)
        slept += 0.25
    share, longest_wait = waiting.stop(steps=1)
    assert share * (time.monotonic() - start) > 0.9 * slept
    return slept, longest_wait


def test_a_sleep_is_a_wait():
    slept, longest_wait = sleep_while_watched()
    assert longest_wait > slept / 2


def test_another_threads_work_is_no_wait():
    with a_thread_that_computes():
        start = time.monotonic()
        _, longest_wait = sleep_while_watched()
    assert longest_wait < (time.monotonic() - start) / 2
