"""Readers for DeepSpeed's checkpoint format, which do not import DeepSpeed."""
