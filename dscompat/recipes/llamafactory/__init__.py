"""LLaMA-Factory's recipes."""
