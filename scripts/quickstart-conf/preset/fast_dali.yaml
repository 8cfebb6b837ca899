# @package _global_
defaults:
  - fast
  - _self_

loader: dali
