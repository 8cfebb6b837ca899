version: 1
precision: bf16
checkpointing: 2full+4ops
micro_batch_size: auto
compile: none
devices:
- 0
- 2
workers: 0
transforms: fused
