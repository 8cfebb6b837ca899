"""Compute a large output layer's logits only for the rows that have labels, and in chunks.

heads.py finds the layers and has them return the `LazyLogits` of tensor.py, from which loss.py computes a loss.
"""

from trainperf.techniques.lazy_logits.heads import lazy_logits

__all__ = ["lazy_logits"]
