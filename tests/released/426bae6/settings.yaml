version: 1
precision: bf16
micro_batch_size: auto
devices:
- 0
- 2
workers: 0
