"""Keep a trial from touching the project's logs, checkpoints and remote runs.

These modules import no library themselves: in a command they are loaded before the script's first line.
"""
