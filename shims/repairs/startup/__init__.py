"""Repairs to DeepSpeed's start-up and engine construction."""
