"""Repairs to optimizers, schedulers and mixed precision."""
