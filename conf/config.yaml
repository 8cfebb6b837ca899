defaults:
  - trainperf_defaults
