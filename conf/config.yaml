# `trainperf_keys` holds every setting and option at its default; `trainperf run --help` lists them.
defaults:
  - trainperf_keys
  - _self_
  - data: digits
  - recipe: convnet
  - preset: baseline
