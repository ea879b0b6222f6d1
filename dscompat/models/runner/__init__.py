"""Running a model on a micro-batch."""
