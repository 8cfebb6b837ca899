"""The kernel denies every write outside the writable folders. It needs no privilege, so containers allow it."""

import os
import struct

from trainperf.sandbox.linux import call
from trainperf.sandbox.state import KERNEL_FOLDERS, SHARED_MEMORY, Sandbox, is_within

_CREATE_RULESET_VERSION, _RULE_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
# The rights that change files, by the version of Landlock that brought them: to write a file and to remove or make
# any kind of entry; to move one to another folder; to truncate.
_WRITE_RIGHTS = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


def enter(sandbox: Sandbox) -> None:
    """For this process and all that it starts. There is no way back."""
    if is_within(os.getcwd(), SHARED_MEMORY):
        raise OSError(f"the current folder is in {SHARED_MEMORY}, which must stay writable")
    version = call("landlock_create_ruleset", None, 0, _CREATE_RULESET_VERSION)
    rights = sum(bits for since, bits in _WRITE_RIGHTS.items() if since <= version)
    ruleset = call("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
    for folder in (*KERNEL_FOLDERS, *sandbox.writable, sandbox.trials):
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(folder, os.O_PATH)
        call("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
