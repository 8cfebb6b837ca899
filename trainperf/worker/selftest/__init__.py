"""The worker's half of `trainperf selftest`: small projects, and the tasks that watch them train."""
