"""The `trainperf` command."""
