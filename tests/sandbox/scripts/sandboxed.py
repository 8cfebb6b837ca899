"""`sandboxed.py MECHANISM SCRIPT ...` runs each Python script in a sandbox, as the launcher would start a command."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from trainperf.sandbox.create import LAUNCH, create_sandbox, environment_for
from trainperf.sandbox.layers import new_layer, share_prepared
from trainperf.supervisor.scratch import scratch_folder

with scratch_folder() as scratch:
    shared = new_layer(scratch)
    sandbox = create_sandbox(sys.argv[1], scratch, Path("trainperf-runs").resolve()).with_layer(shared)
    for script in sys.argv[2:]:
        layer = new_layer(scratch)
        environment = environment_for(sandbox.with_layer(layer))
        done = subprocess.Popen([*LAUNCH, sys.executable, "-c", script], env=environment, process_group=0)
        done.wait()
        with contextlib.suppress(ProcessLookupError):  # what it has left running, such as a resource tracker
            os.killpg(done.pid, signal.SIGKILL)
        if done.returncode:
            sys.exit(done.returncode)
        share_prepared(layer, shared)
