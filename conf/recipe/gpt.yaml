# @package _global_
defaults:
  - _self_
  - override /data: text

recipe:
  name: gpt
  target: trainperf.recipes.gpt:build
  size: tiny  # tiny, small, medium or gpt2
  lr: null  # by default, suited to the size
  weight_decay: 0.1
