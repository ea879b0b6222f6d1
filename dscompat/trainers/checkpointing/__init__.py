"""Saving, pruning and resuming a run's checkpoints."""
