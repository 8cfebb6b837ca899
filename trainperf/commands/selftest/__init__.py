"""`trainperf selftest`: prove each setting and each measurement on this machine."""
