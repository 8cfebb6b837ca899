"""The Trainer, and the processes that run a trial with it."""
