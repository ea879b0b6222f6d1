"""The contents of a run's output directory."""
