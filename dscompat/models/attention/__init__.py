"""Attention over packed sequences, and the choice of its kernel."""
