"""`trainperf cache` and `trainperf cache clear`."""

import argparse
from datetime import datetime

from trainperf._utils import caches
from trainperf._utils.files import cache_home


def main(arguments: argparse.Namespace) -> int:
    entries, home = caches.entries(), cache_home()
    if not entries:
        print(f"Nothing is cached in {home}.")
    elif arguments.action == "clear":
        removed = [entry for entry in entries if caches.remove(entry)]
        print(f"Removed {_size(sum(entry.bytes for entry in removed))} from {home}.")
        if len(removed) < len(entries):
            print("Caches that a running job is still filling were kept.")
    else:
        for entry in entries:
            what = entry.what.encode(errors="backslashreplace").decode()
            print(f"{_size(entry.bytes):>9}  {datetime.fromtimestamp(entry.written):%Y-%m-%d %H:%M}  {what}")
        print(f"{_size(sum(entry.bytes for entry in entries)):>9}  in {home}. `trainperf cache clear` removes it.")
    return 0


def _size(count: int) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / factor:.1f} {unit}"
