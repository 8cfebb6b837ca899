"""Micro-batches and added ranks, whose gradients add up to those of the whole batch."""
