"""Choosing a model's class, precision and config, and loading its weights."""
