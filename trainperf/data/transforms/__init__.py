"""`transforms=fused`: torchvision pipelines as batch operations, run by torch or DALI. Start at `fusion.py`."""
