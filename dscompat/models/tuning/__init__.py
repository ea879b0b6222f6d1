"""Choosing what is trained: adapters and frozen modules."""
