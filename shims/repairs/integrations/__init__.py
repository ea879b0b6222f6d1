"""Repairs to how transformers and PEFT use DeepSpeed."""
