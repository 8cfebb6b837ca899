"""Helpers that know nothing of training runs: one for each job."""
