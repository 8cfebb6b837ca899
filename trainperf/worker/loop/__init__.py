"""Trials in a loop that the script runs itself: plain PyTorch, Accelerate, Fabric or Hugging Face's Trainer."""
