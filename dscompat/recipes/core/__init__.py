"""The code that all recipe dialects share."""
