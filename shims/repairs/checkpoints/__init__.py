"""Repairs to DeepSpeed's checkpoints and their converters."""
