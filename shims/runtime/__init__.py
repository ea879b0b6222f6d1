"""Accessors for the internal state of DeepSpeed's engines and optimizers."""
