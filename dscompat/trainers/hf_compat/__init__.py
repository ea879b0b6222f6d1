"""The interface that scripts for transformers and TRL expect of a trainer."""
