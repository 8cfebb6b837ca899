"""Keep a trial from changing the user's files and from publishing anything. docs/sandbox.md has the user's view.

A trial writes to a layer, reads its own writes back from there, and the layer is thrown away when the trial ends.

    state          the Sandbox record, which every process of a trial finds in its environment
    create         the supervisor's end: choose a mechanism, and wrap a command so that it starts in the sandbox
    launch         that wrapper
    process        a trial's end: what each Python process sets up, and how a forked trial gets a layer of its own
    layers         prepared data outlives its layer, so that later trials need not prepare it again
    overlay        the first mechanism, overlayfs in a mount namespace; with `direct_reads`
    landlock       the second, for containers; with `copy_on_write` and `redirect`, which divert Python's writes
    native         libraries that open paths in native code
    loggers, services, uploads   what would leave the machine

This package is loaded before a script's first line, so it imports only the standard library.
"""
