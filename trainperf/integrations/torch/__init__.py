"""Any training loop that is not Lightning's. `watcher.py` finds it, and `training.py` drives a `Run` from it."""
