# Written by `trainperf tune` for recipe=command command=python train.py --epochs 3000
# 2.17x for your whole run, and 4.30x in training (3.81 to 4.67).
# With its start and its validation, your run will take about 78 s in place of 169 s, which saves 0.025 h.
# Quality kept: the equivalence check shows the same training, so no seeds are needed. val/accuracy: higher is better.
# The training is the same as plain Lightning's over a few short epochs.
# 6,291 samples/s against 1,433. Peak memory 0.00113 MB against 0.000984.
# To train with it: trainperf exec tuned.yaml -- python train.py --epochs 3000
version: 1
tuned_for: 2 x AMD EPYC with bf16
precision: fp32            # as you set it
micro_batch_size: 8        # speed 1.77x, memory 1.15x
