"""How trainperf gets into the Python that a user's command starts. This package uses the standard library only."""

import time

LOADED = time.monotonic()
