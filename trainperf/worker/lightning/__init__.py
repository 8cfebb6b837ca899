"""Trials under a Lightning Trainer. Start reading at worker.py."""
