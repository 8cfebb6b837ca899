import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from trainperf.measure.waiting import Waiting


def test_a_sleep_is_a_wait_and_another_threads_work_is_not():
    waiting = Waiting()
    time.sleep(0.5)
    share, slept = waiting.stop(steps=1)
    assert share > 0.5 and slept > 0.25

    waiting = Waiting()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hashlib.pbkdf2_hmac, "sha256", b"", b"", 3_000_000).result()  # without the GIL
    seconds = time.monotonic() - waiting.start
    assert waiting.stop(steps=1)[1] < seconds / 2
