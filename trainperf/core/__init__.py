"""A training run under some settings, whatever the framework. Start reading at `run.py`."""
