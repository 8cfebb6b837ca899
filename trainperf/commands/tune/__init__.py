"""`trainperf tune`. Start reading at tuner.py."""
