"""Split a batch into micro-batches, or over added ranks, such that the gradients add up to those of the whole.

`step.py` runs the micro-batches, which `slicing.py` cuts. `terms.py` reads a loss as a sum of terms, `experiment.py`
and `rules.py` find out how each is reduced over the samples, and `weights.py` weights them. `outputs.py` merges what
the step logs and returns.
"""
